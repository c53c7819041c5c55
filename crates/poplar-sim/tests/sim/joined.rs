//! The fast executor may run the vertices of a columnwise codelet as one call, and nothing else may show it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use poplar_sim::{
    Codelet, Cost, DType, EngineOptions, Fault, Field, Part, Tensor, Vertex, VertexSizes, Vertices,
};
use test_device::{Device, error_of};

use crate::codelets::Add;

const BLOCKS: usize = 8;
const HEIGHT: usize = 3;
const BLOCK: usize = 6;
const WIDTH: usize = BLOCKS * BLOCK;

/// Reads each column as the digits of a number, so that the order of the rows shows. It counts its calls.
struct Digits(Arc<AtomicUsize>);

impl Codelet for Digits {
    type Params = ();

    fn fields(&self) -> Vec<Field> {
        vec![Field::input("rows", DType::I32), Field::output("numbers", DType::I32)]
    }

    fn compute(&self, (): (), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        self.0.fetch_add(1, Ordering::Relaxed);
        let (rows, numbers) = (vertex.input::<i32>(0)?, vertex.output::<i32>(1)?);
        numbers.fill(0);
        for row in rows.chunks(numbers.len()) {
            numbers.iter_mut().zip(row).for_each(|(number, digit)| *number = *number * 100 + digit);
        }
        Ok(())
    }

    fn estimate(&self, (): (), _: &VertexSizes<'_>) -> Cost {
        Cost::cycles(10)
    }

    fn is_columnwise(&self) -> bool {
        true
    }
}

/// As [`Add`], but faults at a negative value.
struct Checked;

impl Codelet for Checked {
    type Params = i32;

    fn fields(&self) -> Vec<Field> {
        Add { cycles: 1 }.fields()
    }

    fn compute(&self, amount: i32, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        if vertex.input::<i32>(0)?.iter().any(|&value| value < 0) {
            return Err(Fault::new("is negative"));
        }
        Add { cycles: 1 }.compute(amount, vertex)
    }

    fn estimate(&self, _: i32, _: &VertexSizes<'_>) -> Cost {
        Cost::cycles(10)
    }
}

struct Case {
    device: Device,
    partials: Tensor,
    numbers: Tensor,
    calls: Arc<AtomicUsize>,
}

/// Row `r` of the partials is `values + r`. Each combining vertex takes `columns` of `view` of them.
fn case(values: Vec<i32>, columns: usize, view: fn(&Tensor) -> Tensor) -> Case {
    let mut device = Device::new(BLOCKS * HEIGHT);
    device.options = EngineOptions::default().threads(2);
    let (input, calls) = (device.input(values), Arc::default());
    let partials = device.graph.add_linear_variable(DType::I32, &[HEIGHT, WIDTH], "partials").unwrap();
    let numbers = device.graph.add_linear_variable(DType::I32, &[WIDTH], "numbers").unwrap();
    let mut makers = Vertices::new(Checked, [&input, &partials]);
    for tile in 0..BLOCKS * HEIGHT {
        let part = |start: usize| Part::range(start..start + BLOCK);
        makers.add(tile, [&part(tile % BLOCKS * BLOCK), &part(tile * BLOCK)], (tile / BLOCKS) as i32);
    }
    let mut combiners = Vertices::new(Digits(Arc::clone(&calls)), [&view(&partials), &numbers]);
    for (tile, start) in (0..WIDTH).step_by(columns).enumerate() {
        let part = Part::range(start..start + columns);
        combiners.add(tile, [&part.repeated(HEIGHT, WIDTH), &part], ());
    }
    device.cx().execute("make", makers).unwrap();
    device.cx().execute("combine", combiners).unwrap();
    Case { device, partials, numbers, calls }
}

fn counting() -> Vec<i32> {
    (0..WIDTH as i32).collect()
}

fn expected(rows: [i32; HEIGHT], values: impl Iterator<Item = i32>) -> Vec<i32> {
    values.map(|value| rows.iter().fold(0, |number, row| number * 100 + value + row)).collect()
}

#[test]
fn the_vertices_of_a_block_run_as_one_call() {
    let Case { device, numbers, calls, .. } = case(counting(), 2, Tensor::clone);
    assert_eq!(device.eval(&numbers), expected([0, 1, 2], 0..WIDTH as i32).into());
    assert_eq!(
        calls.load(Ordering::Relaxed),
        BLOCKS + WIDTH / 2,
        "one for each block, and then the strict executor's"
    );
}

#[test]
fn vertices_that_straddle_blocks_or_see_another_order_give_their_own_results() {
    let (forwards, backwards) = (|| 0..WIDTH as i32, (0..WIDTH as i32).rev());
    for (Case { device, numbers, .. }, expected) in [
        (case(counting(), 4, Tensor::clone), expected([0, 1, 2], forwards())),
        (case(counting(), 2, |partials| partials.reverse(0).unwrap()), expected([2, 1, 0], forwards())),
        (case(counting(), 2, |partials| partials.reverse(1).unwrap()), expected([0, 1, 2], backwards)),
    ] {
        assert_eq!(device.eval(&numbers), expected.into());
    }
}

#[test]
fn partials_that_something_else_reads_are_kept() {
    let Case { device, partials, numbers, .. } = case(counting(), 2, Tensor::clone);
    let rows = (0..HEIGHT as i32).flat_map(|row| (0..WIDTH as i32).map(move |value| value + row));
    assert_eq!(device.run(&[&numbers, &partials]).outputs[1].to_vec::<i32>().unwrap(), Vec::from_iter(rows));
}

#[test]
fn a_fault_names_the_first_step_and_its_own_tile() {
    let mut values = counting();
    values[5 * BLOCK] = -1;
    let Case { device, numbers, .. } = case(values, 2, Tensor::clone);
    assert_eq!(error_of(device.try_run(&[&numbers])), "make: tile 5: is negative");
}
