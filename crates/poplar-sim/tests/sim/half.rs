//! The half-precision modes.

use poplar_sim::half::f16;
use poplar_sim::{
    Codelet, Cost, DType, EngineOptions, Fault, Field, HalfOverflow, Rounding, Tensor, Vertex, VertexSizes,
    Vertices,
};
use test_device::Device;

struct Narrow;

impl Codelet for Narrow {
    type Params = ();

    fn fields(&self) -> Vec<Field> {
        vec![Field::input("from", DType::F32), Field::output("to", DType::F16)]
    }

    fn compute(&self, (): (), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let (from, to) = (vertex.input(0)?, vertex.output(1)?);
        vertex.half().narrow(from, to);
        Ok(())
    }

    fn estimate(&self, (): (), _: &VertexSizes<'_>) -> Cost {
        Cost::cycles(1000)
    }
}

pub(crate) fn narrow(device: &mut Device, from: &Tensor) -> Tensor {
    let to = device.graph.add_variable_like(from, DType::F16, "to").unwrap();
    let mut vertices = Vertices::new(Narrow, [from, &to]);
    device
        .graph
        .tile_parts(&to)
        .unwrap()
        .iter()
        .for_each(|(tile, part)| vertices.add(*tile, [part, part], ()));
    device.cx().scope("op").execute("narrow", vertices).unwrap();
    to
}

fn rounded(options: EngineOptions, values: Vec<f32>) -> Result<Vec<f16>, String> {
    let mut device = Device::new(4);
    device.options = options;
    let from = device.input_on(2, values);
    let to = narrow(&mut device, &from);
    device.try_run(&[&to]).map(|run| run.outputs[0].to_vec().unwrap()).map_err(|error| error.to_string())
}

#[test]
fn overflow_saturates_or_gives_nan_or_infinity() {
    let bits = |mode| {
        let values = rounded(
            EngineOptions::default().half_overflow(mode),
            vec![65519.0, 65520.0, -1e9, f32::NAN, 6e-8],
        );
        values.unwrap().iter().map(|value| value.to_bits()).collect::<Vec<_>>()
    };
    assert_eq!(bits(HalfOverflow::Saturate), [0x7BFF, 0x7BFF, 0xFBFF, 0x7ECE, 1]);
    assert_eq!(bits(HalfOverflow::Nan), [0x7BFF, 0x7ECE, 0x7ECE, 0x7ECE, 1]);
    assert_eq!(bits(HalfOverflow::Infinity), [0x7BFF, 0x7C00, 0xFC00, 0x7ECE, 1]);
}

#[test]
fn stochastic_rounding_is_right_on_average() {
    let stochastic = EngineOptions::default().rounding(Rounding::Stochastic);
    for (low, spacing) in [(1.0, 2.0_f32.powi(-10)), (-2048.0, -2.0), (2.0_f32.powi(-24), 2.0_f32.powi(-24))]
    {
        let values = vec![low + spacing / 4.0; 8000];
        assert!(
            rounded(EngineOptions::default(), values.clone())
                .unwrap()
                .iter()
                .all(|value| value.to_f32() == low)
        );
        let results = rounded(stochastic, values).unwrap();
        let count = |wanted: f32| results.iter().filter(|value| value.to_f32() == wanted).count();
        assert_eq!(count(low) + count(low + spacing), 8000);
        assert!((1850..2150).contains(&count(low + spacing)));
    }
    assert_eq!(rounded(stochastic, vec![2e-8; 100]).unwrap(), [f16::ZERO; 100]);
}

#[test]
fn the_trap_names_the_operator_and_the_tile() {
    let trap = EngineOptions::default().trap(true);
    assert!(rounded(trap, vec![65504.0]).is_ok());
    assert_eq!(
        rounded(trap, vec![1e6]).unwrap_err(),
        "op/narrow: tile 2: a half-precision result overflowed"
    );
    assert_eq!(
        rounded(trap, vec![f32::NAN]).unwrap_err(),
        "op/narrow: tile 2: a NaN was written to field `to`"
    );
}
