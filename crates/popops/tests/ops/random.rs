use poplar_sim::ndarray::ArrayD;
use poplar_sim::{DType, Data};
use popops::Distribution;
use test_device::{Device, TILE_COUNTS, floats};

const LEN: usize = 20_011;

fn draw(tiles: usize, seed: u64, stream: u64, distribution: Distribution) -> ArrayD<f64> {
    let mut device = Device::new(tiles);
    let seed = device.input(Data::scalar(seed));
    let like = device.scattered_input(Data::zeros(DType::U8, &[LEN]).unwrap());
    let out = popops::random(&mut device.cx(), &seed, stream, distribution, DType::F32, &like).unwrap();
    floats(&device.eval(&out))
}

#[test]
fn each_distribution_has_its_moments_on_any_number_of_tiles() {
    // The mean, the variance, and the share within one deviation of the mean.
    for (distribution, expected) in [
        (Distribution::Uniform { low: -1.0, high: 3.0 }, [1.0, 4.0 / 3.0, 0.577]),
        (Distribution::Normal { mean: 2.0, deviation: 0.5 }, [2.0, 0.25, 0.683]),
        (Distribution::Bernoulli(0.3), [0.3, 0.21, 0.7]),
    ] {
        let [values, others @ ..] = TILE_COUNTS.map(|tiles| draw(tiles, 1, 2, distribution));
        assert!(others.iter().all(|other| *other == values));
        let mean = values.mean().unwrap();
        let variance = values.var(0.0);
        let near =
            values.iter().filter(|value| (*value - mean).abs() < variance.sqrt()).count() as f64 / LEN as f64;
        assert!(
            [mean, variance, near]
                .iter()
                .zip(expected)
                .all(|(found, expected)| (found - expected).abs() < 0.025),
            "{distribution:?}"
        );
    }
}

#[test]
fn seeds_and_streams_are_independent() {
    let [first, others @ ..] = [(0, 0), (1, 0), (0, 1), (1, 1)]
        .map(|(seed, stream)| draw(4, seed, stream, Distribution::Normal { mean: 0.0, deviation: 1.0 }));
    assert!(others.iter().all(|other| (other * &first).mean().unwrap().abs() < 0.025));
}

#[test]
fn dropout_keeps_the_mean_and_scaled_add_adds() {
    let mut device = Device::new(37);
    let seed = device.input(Data::scalar(7_u64));
    let x = device.scattered_input(vec![1.0_f32; LEN]);
    let dropped = popops::dropout(&mut device.cx(), &seed, 0, &x, 0.25).unwrap();
    popops::scaled_add(&mut device.cx(), &dropped, &x, -0.5).unwrap();
    let values = floats(&device.eval(&dropped));
    assert!(
        values.iter().all(|value| [-0.5, 3.5].contains(value)) && (values.mean().unwrap() - 0.5).abs() < 0.05
    );
}
