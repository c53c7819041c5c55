//! Random numbers. Each is a hash of the seed, the stream and its element's index, so no mapping or plan changes it.

use poplar_sim::{
    Codelet, Cost, Cx, DType, Fault, Field, Part, Result, Tensor, Vertex, VertexSizes, Vertices, ensure,
};

use crate::{Number, arg, map};

/// What random numbers are drawn from.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Distribution {
    /// Floats from `low` up to `high`.
    Uniform {
        /// The lower bound.
        low: f32,
        /// The upper bound.
        high: f32,
    },
    /// Floats.
    Normal {
        /// The mean.
        mean: f32,
        /// The standard deviation.
        deviation: f32,
    },
    /// 1 with this probability and otherwise 0, in any type.
    Bernoulli(f32),
}

/// Random numbers of `dtype` with the shape of `like`, on its tiles. `seed` is one u64 on the device, and calls that
/// share it give independent numbers if their `stream` differs. A second u64 `n` asks for the `n`th such tensor of a
/// longer one, so that the parts of a batch draw what the whole would.
#[doc(alias = "uniform", alias = "normal", alias = "bernoulli")]
pub fn random(
    cx: &mut Cx<'_>,
    seed: &Tensor,
    stream: u64,
    distribution: Distribution,
    dtype: DType,
    like: &Tensor,
) -> Result<Tensor> {
    ensure!(
        seed.dtype() == DType::U64 && matches!(seed.len(), 1 | 2),
        "random",
        "the seed must be one or two u64, not {seed:?}"
    );
    let is_valid = match distribution {
        Distribution::Uniform { low, high } => {
            dtype.is_float() && low <= high && low.is_finite() && high.is_finite()
        }
        Distribution::Normal { mean, deviation } => {
            dtype.is_float() && mean.is_finite() && (0.0..f32::INFINITY).contains(&deviation)
        }
        Distribution::Bernoulli(probability) => {
            dtype == dtype.carrier() && (0.0..=1.0).contains(&probability)
        }
    };
    ensure!(is_valid, "random", "cannot draw {dtype} from {distribution:?}");
    let out = if like.contains_aliases() || !cx.tile_mapping(like)?.is_complete {
        cx.add_linear_variable(dtype, like.shape(), "random")?
    } else {
        cx.add_variable_like(like, dtype, "random")?
    };
    let (tiles, parts): (Vec<_>, Vec<_>) = cx.tile_parts(&out)?.into_iter().unzip();
    let mut vertices = Vertices::new(
        Random { distribution, dtype, stream, len: out.len() as u64, parts: parts.clone() },
        [seed, &out],
    );
    for (number, (tile, part)) in (0..).zip(tiles.into_iter().zip(&parts)) {
        vertices.add(tile, [&Part::range(0..seed.len()), part], number);
    }
    cx.execute("random", vertices).map(|()| out)
}

/// Keeps each float with `keep_probability` and divides it by that, and makes the rest 0. The same seed and stream
/// drop the same elements, so this is also its own gradient.
pub fn dropout(
    cx: &mut Cx<'_>,
    seed: &Tensor,
    stream: u64,
    x: &Tensor,
    keep_probability: f32,
) -> Result<Tensor> {
    ensure!(
        x.dtype().is_float() && keep_probability > 0.0,
        "dropout",
        "cannot keep {keep_probability} of {x:?}"
    );
    let kept = random(cx, seed, stream, Distribution::Bernoulli(keep_probability), DType::Bool, x)?;
    map(cx, &arg(1).select(arg(0) * (1.0 / f64::from(keep_probability)), 0), &[x, &kept])
}

struct Random {
    distribution: Distribution,
    dtype: DType,
    stream: u64,
    len: u64,
    parts: Vec<Part>,
}

/// The `position`th output of SplitMix64 from the state `key`.
fn split_mix(key: u64, position: u64) -> u64 {
    poplar_sim::kit::scramble(key.wrapping_add(position.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15)))
}

impl Distribution {
    fn sample(self, bits: u64) -> f32 {
        let unit = (bits >> 40) as f32 / (1 << 24) as f32;
        match self {
            Self::Uniform { low, high } => {
                let value = (f64::from(low) + f64::from(unit) * (f64::from(high) - f64::from(low))) as f32;
                value.min(high.next_down()).max(low)
            }
            // Box and Muller's transform.
            Self::Normal { mean, deviation } => {
                let radius = (-2.0 * libm::logf((bits as u32 as f32 + 0.5) / 2.0_f32.powi(32))).sqrt();
                mean + deviation * radius * libm::cosf(std::f32::consts::TAU * unit)
            }
            Self::Bernoulli(probability) => (unit < probability).into(),
        }
    }
}

impl Codelet for Random {
    /// Which part the vertex fills.
    type Params = u32;

    fn fields(&self) -> Vec<Field> {
        vec![Field::input("seed", DType::U64), Field::output("out", self.dtype)]
    }

    fn compute(&self, part: u32, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let seed = vertex.input::<u64>(0)?;
        let part = &self.parts[part as usize];
        let key = split_mix(split_mix(seed[0], 0), self.stream);
        let first = seed.get(1).map_or(0, |before| before.wrapping_mul(self.len));
        let mut values = vec![0.0; part.len()];
        for (position, indices) in part.runs() {
            for (value, index) in values[position..].iter_mut().zip(indices) {
                *value = self.distribution.sample(split_mix(key, first.wrapping_add(index as u64)));
            }
        }
        if self.dtype.is_float() {
            f32::store(self.dtype, &values, vertex.output(1)?, vertex.half());
        } else {
            let whole: Vec<_> = values.iter().map(|&value| value as i128).collect();
            i128::store(self.dtype, &whole, vertex.output(1)?, vertex.half());
        }
        Ok(())
    }

    /// Each worker has a generator that gives a vector in one instruction, so this is seeding it, and then a draw, a
    /// scaling and a store (inferred).
    fn estimate(&self, _: u32, sizes: &VertexSizes<'_>) -> Cost {
        let target = sizes.target();
        let width = sizes.target().vector_width(self.dtype).min(4);
        Cost::cycles(50 * target.workers + target.worker_cycles(sizes.elements(1).div_ceil(width), 3))
    }
}
