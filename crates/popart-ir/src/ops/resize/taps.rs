//! Which inputs each output of a resized axis is made from, and with what weights.

use poplar_sim::{Result, ensure};

/// The tables are made on the host.
const MAX_TAPS: usize = 1 << 26;

/// How one axis changes.
pub(super) struct Axis {
    pub inputs: usize,
    pub outputs: usize,
    pub scale: f64,
    /// The start and end of what is cropped, as fractions.
    pub region: [f64; 2],
}

impl Axis {
    pub(super) fn scaled(inputs: usize, scale: f64) -> Result<Self> {
        ensure!(scale > 0.0 && scale.is_finite(), "scales", "must be finite and above 0, not {scale}");
        // In f32, as the scale is, so that 0.7 of 10 is 7.
        let outputs = if scale == 1.0 { inputs } else { (inputs as f32 * scale as f32) as usize };
        Ok(Self { scale, ..Self::sized(inputs, outputs) })
    }

    pub(super) fn sized(inputs: usize, outputs: usize) -> Self {
        Self {
            inputs,
            outputs,
            scale: if inputs == outputs { 1.0 } else { outputs as f64 / inputs as f64 },
            region: [0.0, 1.0],
        }
    }
}

/// `coordinate_transformation_mode`
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Coordinates {
    HalfPixel,
    Symmetric,
    PyTorch,
    Corners,
    Asymmetric,
    Centres,
    Crop,
}

#[derive(Clone, Copy)]
pub(super) enum Rounding {
    HalfDown,
    HalfUp,
    Down,
    Up,
    /// Before opset 11: down when enlarging, and up when shrinking.
    Legacy,
}

#[derive(Clone, Copy)]
pub(super) enum Filter {
    Nearest(Rounding),
    Linear,
    Cubic(f64),
}

pub(super) struct Sampler {
    pub filter: Filter,
    pub coordinates: Coordinates,
    pub antialias: bool,
    pub exclude_outside: bool,
}

/// `width` indices and weights for each output. With a width of 1, every weight is 1.
pub(super) struct Taps {
    pub width: usize,
    pub indices: Vec<i32>,
    pub weights: Vec<f64>,
    /// For each output, whether a crop takes it from beyond the input.
    pub is_outside: Vec<bool>,
}

impl Filter {
    /// The weight of an input at this distance.
    fn weight(self, distance: f64) -> f64 {
        match self {
            Self::Cubic(a) if distance <= 1.0 => {
                ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0
            }
            Self::Cubic(a) if distance < 2.0 => a * (distance - 1.0) * (distance - 2.0).powi(2),
            _ => (1.0 - distance).max(0.0),
        }
    }
}

impl Sampler {
    /// Where an output lies among the inputs.
    fn position(&self, axis: &Axis, output: usize) -> f64 {
        let y = output as f64;
        let last = axis.inputs as f64 - 1.0;
        let scale = axis.scale;
        let stretched = scale * axis.inputs as f64;
        let centred = (y + 0.5) / scale - 0.5;
        let position = match (self.coordinates, axis.outputs) {
            (Coordinates::PyTorch | Coordinates::Corners, 1) => 0.0,
            (Coordinates::HalfPixel | Coordinates::PyTorch, _) => centred,
            (Coordinates::Symmetric, outputs) => {
                centred + axis.inputs as f64 / 2.0 * (1.0 - outputs as f64 / stretched)
            }
            (Coordinates::Corners, outputs) => y * last / (outputs - 1) as f64,
            (Coordinates::Asymmetric, _) => y / scale,
            (Coordinates::Centres, _) => centred + 0.5,
            (Coordinates::Crop, outputs) => {
                let along = if outputs == 1 { 0.5 } else { y / (outputs - 1) as f64 };
                (axis.region[0] + along * (axis.region[1] - axis.region[0])) * last
            }
        };
        // A rounded scale must not decide on which side of a pixel's edge an output falls.
        let on_grid = (position * 2.0).round() / 2.0;
        if (position - on_grid).abs() <= 1e-7 * (1.0 + position.abs()) { on_grid } else { position }
    }

    pub(super) fn taps(&self, axis: &Axis) -> Result<Taps> {
        let Axis { inputs, outputs, scale, .. } = *axis;
        ensure!(inputs > 0 || outputs == 0, "input", "is empty, so it cannot be resized to {outputs}");
        let stretch = if self.antialias && outputs > 0 { scale.min(1.0) } else { 1.0 };
        let radius = (if let Filter::Cubic(_) = self.filter { 2.0 } else { 1.0 } / stretch).ceil() as usize;
        let is_small =
            outputs.saturating_mul(radius.saturating_mul(2)) <= MAX_TAPS && inputs <= i32::MAX as usize;
        ensure!(is_small, "input", "resizing {inputs} to {outputs} needs more than {MAX_TAPS} weights");

        let positions = (0..outputs).map(|output| self.position(axis, output)).collect::<Vec<_>>();
        let last = inputs as f64 - 1.0;
        let is_outside = positions
            .iter()
            .map(|position| self.coordinates == Coordinates::Crop && !(0.0..=last).contains(position))
            .collect();
        let index = |position: f64| position.clamp(0.0, last) as i32;
        let rounding = match self.filter {
            Filter::Nearest(rounding) => Some(rounding),
            _ => (stretch == 1.0 && positions.iter().all(|position| position.fract() == 0.0))
                .then_some(Rounding::Down),
        };
        if let Some(rounding) = rounding {
            let nearest = positions.iter().map(|position| match rounding {
                Rounding::HalfDown => (position - 0.5).ceil(),
                Rounding::HalfUp => (position + 0.5).floor(),
                Rounding::Legacy if scale < 1.0 => position.ceil(),
                Rounding::Down | Rounding::Legacy => position.floor(),
                Rounding::Up => position.ceil(),
            });
            return Ok(Taps {
                width: 1,
                indices: nearest.map(index).collect(),
                weights: Vec::new(),
                is_outside,
            });
        }
        let mut taps = Taps { width: 2 * radius, indices: Vec::new(), weights: Vec::new(), is_outside };
        for position in positions {
            let neighbours = (0..taps.width).map(|tap| position.floor() + 1.0 - radius as f64 + tap as f64);
            let weight = |at: f64| {
                let is_excluded = self.exclude_outside && !(0.0..=last).contains(&at);
                if is_excluded { 0.0 } else { self.filter.weight((at - position).abs() * stretch) }
            };
            let total: f64 = neighbours.clone().map(weight).sum();
            taps.weights
                .extend(neighbours.clone().map(|at| if total == 0.0 { 0.0 } else { weight(at) / total }));
            taps.indices.extend(neighbours.map(index));
        }
        Ok(taps)
    }
}
