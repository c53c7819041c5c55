//! The fast executor runs many vertices as one call, and steps together. Nothing but the count of calls may show it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use poplar_sim::{
    Axis, Block, Codelet, Cost, DType, Engine, EngineOptions, Fault, Field, Grid, Part, Program, Tensor,
    Vertex, VertexSizes, Vertices,
};
use test_device::{Device, error_of};

use crate::codelets::{Add, Bump};

const HEIGHT: usize = 3;
const WIDTH: usize = 48;
const BLOCK: usize = 6;
const TILES: usize = HEIGHT * WIDTH / BLOCK;

/// Reads each column as the digits of a number, so that the order of the rows shows.
struct Digits;

impl Codelet for Digits {
    type Params = ();

    fn fields(&self) -> Vec<Field> {
        vec![Field::input("rows", DType::I32), Field::output("numbers", DType::I32)]
    }

    fn compute(&self, (): (), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let rows = vertex.input::<i32>(0)?;
        let numbers = vertex.output::<i32>(1)?;
        numbers.fill(0);
        for row in rows.chunks(numbers.len()) {
            numbers.iter_mut().zip(row).for_each(|(number, digit)| *number = *number * 100 + digit);
        }
        Ok(())
    }

    fn estimate(&self, (): (), _: &VertexSizes<'_>) -> Cost {
        Cost::cycles(10)
    }
}

/// As [`Add`], but faults at a negative value. It counts its calls.
#[derive(Clone, Default)]
struct Checked(Arc<AtomicUsize>);

impl Codelet for Checked {
    type Params = i32;

    fn fields(&self) -> Vec<Field> {
        Add { cycles: 1 }.fields()
    }

    fn compute(&self, amount: i32, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        self.0.fetch_add(1, Ordering::Relaxed);
        if vertex.input::<i32>(0)?.iter().any(|&value| value < 0) {
            return Err(Fault::new("is negative"));
        }
        Add { cycles: 1 }.compute(amount, vertex)
    }

    fn estimate(&self, _: i32, _: &VertexSizes<'_>) -> Cost {
        Cost::cycles(10)
    }
}

fn counting(len: usize) -> Vec<i32> {
    (0..len as i32).collect()
}

fn device() -> Device {
    let mut device = Device::new(TILES);
    device.options = EngineOptions::default().threads(1);
    device
}

/// A variable whose row `r` is `input + r`, and which is stored block by block.
fn make(device: &mut Device, codelet: Checked, input: &Tensor) -> Tensor {
    let grid = Grid::new(&[HEIGHT, WIDTH], &[2, 10]).unwrap();
    let rows =
        device.graph.add_blocked_variable(DType::I32, &grid, "rows", |block| [block.number()]).unwrap();
    let axes = [Axis::fixed(HEIGHT, 1), Axis::independent(WIDTH, BLOCK).panels(16)];
    let describe = |block: &[Range<usize>]| {
        ([Part::range(block[1].clone()), Part::block(&[HEIGHT, WIDTH], block)], block[0].start as i32)
    };
    let vertices = Vertices::in_blocks(codelet, [input, &rows], &axes, Block::number, describe).unwrap();
    device.cx().execute("make", vertices).unwrap();
    rows
}

fn made() -> Vec<i32> {
    (0..HEIGHT as i32).flat_map(|row| (0..WIDTH as i32).map(move |value| value + row)).collect()
}

fn combine(device: &mut Device, rows: &Tensor) -> Tensor {
    let numbers = device.graph.add_linear_variable(DType::I32, &[WIDTH], "numbers").unwrap();
    let vertices = Vertices::elementwise(&device.graph, Digits, [rows, &numbers], ()).unwrap();
    device.cx().execute("combine", vertices.adding_up()).unwrap();
    numbers
}

fn add_into(device: &mut Device, from: &Tensor, amount: i32, to: &Tensor) {
    let vertices = Vertices::elementwise(&device.graph, Add { cycles: 1 }, [from, to], amount).unwrap();
    device.cx().execute("add", vertices).unwrap();
}

fn digits(rows: [i32; HEIGHT], values: impl Iterator<Item = i32>) -> Vec<i32> {
    values.map(|value| rows.iter().fold(0, |number, row| number * 100 + value + row)).collect()
}

#[test]
fn vertices_are_merged_along_independent_axes_only() {
    let mut device = device();
    let codelet = Checked::default();
    let input = device.input(counting(WIDTH));
    let rows = make(&mut device, codelet.clone(), &input);
    assert_eq!(device.eval(&rows).to_vec::<i32>().unwrap(), made());
    let calls = codelet.0.load(Ordering::Relaxed);
    assert_eq!(calls, HEIGHT * WIDTH / 16 + TILES, "one for each panel, and then the strict executor's");
}

#[test]
fn partials_are_combined_in_the_order_of_any_view() {
    let forwards = || 0..WIDTH as i32;
    let backwards = (0..WIDTH as i32).rev();
    for (reversed, expected) in [
        (None, digits([0, 1, 2], forwards())),
        (Some(0), digits([2, 1, 0], forwards())),
        (Some(1), digits([0, 1, 2], backwards)),
    ] {
        let mut device = device();
        let input = device.input(counting(WIDTH));
        let rows = make(&mut device, Checked::default(), &input);
        let numbers =
            combine(&mut device, &reversed.map_or(rows.clone(), |axis| rows.reverse(axis).unwrap()));
        assert_eq!(device.eval(&numbers), expected.into());
    }
}

#[test]
fn what_something_else_reads_is_kept() {
    let mut device = device();
    let input = device.input(counting(WIDTH));
    let rows = make(&mut device, Checked::default(), &input);
    let numbers = combine(&mut device, &rows);
    let more = device.graph.add_linear_variable(DType::I32, &[WIDTH], "more").unwrap();
    add_into(&mut device, &numbers, 1, &more);
    let outputs = device.run(&[&rows, &numbers, &more]).outputs;
    let expected = digits([0, 1, 2], 0..WIDTH as i32);
    assert_eq!(outputs[0].to_vec::<i32>().unwrap(), made());
    assert_eq!(outputs[1], expected.clone().into());
    assert_eq!(outputs[2], expected.iter().map(|number| number + 1).collect::<Vec<_>>().into());
}

#[test]
fn steps_that_follow_may_transpose_and_reverse() {
    let mut device = device();
    let input = device.input(counting(WIDTH));
    let rows = make(&mut device, Checked::default(), &input);
    let [columns, last] = ["columns", "last"]
        .map(|name| device.graph.add_linear_variable(DType::I32, &[WIDTH, HEIGHT], name).unwrap());
    add_into(&mut device, &rows.dim_shuffle(&[1, 0]).unwrap(), 10, &columns);
    device.program.push(Program::copy(&columns.reverse(0).unwrap(), &last));
    let expected =
        (0..WIDTH as i32).rev().flat_map(|value| (0..HEIGHT as i32).map(move |row| value + row + 10));
    assert_eq!(device.eval(&last).to_vec::<i32>().unwrap(), Vec::from_iter(expected));
}

#[test]
fn a_step_that_overwrites_the_input_of_the_one_before_waits_for_it() {
    let mut device = device();
    let input = device.input(counting(WIDTH));
    let rows = make(&mut device, Checked::default(), &input.reverse(0).unwrap());
    let numbers = combine(&mut device, &rows);
    add_into(&mut device, &numbers, 0, &input);
    assert_eq!(device.eval(&input), digits([0, 1, 2], (0..WIDTH as i32).rev()).into());
}

#[test]
fn a_fault_names_the_first_step_and_its_own_tile() {
    let mut device = device();
    let mut values = counting(WIDTH);
    values[5 * BLOCK] = -1;
    let input = device.input(values);
    let rows = make(&mut device, Checked::default(), &input.reverse(0).unwrap().reverse(0).unwrap());
    let numbers = combine(&mut device, &rows);
    assert_eq!(error_of(device.try_run(&[&numbers])), "make: tile 5: is negative");
}

#[test]
fn blocks_that_are_described_wrongly_run_vertex_by_vertex() {
    for wrong in [Part::range(0..16), Part::range(WIDTH..WIDTH + 16)] {
        let mut device = device();
        let input = device.input(counting(WIDTH));
        let out = device.graph.add_linear_variable(DType::I32, &[WIDTH], "out").unwrap();
        let describe = move |block: &[Range<usize>]| {
            let own = Part::range(block[0].clone());
            ([own.clone(), if own.len() == BLOCK { own } else { wrong.clone() }], 0)
        };
        let axes = [Axis::independent(WIDTH, BLOCK).panels(16)];
        let vertices = Vertices::in_blocks(Add { cycles: 1 }, [&input, &out], &axes, Block::number, describe);
        device.cx().execute("add", vertices.unwrap()).unwrap();
        assert_eq!(device.eval(&out), counting(WIDTH).into());
    }
}

#[test]
fn vertices_that_add_cycles_must_be_unmerged() {
    let run = |is_unmerged: bool| {
        let mut device = device();
        let values = device.input_on(0, vec![5]);
        let vertices = Vertices::elementwise(&device.graph, Bump, [&values], 2).unwrap();
        device.cx().execute("bump", if is_unmerged { vertices.unmerged() } else { vertices }).unwrap();
        device.try_run(&[&values])
    };
    assert_eq!(run(true).unwrap().outputs[0], vec![7].into());
    assert!(error_of(run(false)).contains("cannot add cycles"));
}

#[test]
fn weights_that_the_host_writes_are_packed_again() {
    let mut device = device();
    let input = device.input(vec![0; WIDTH]);
    let rows = make(&mut device, Checked::default(), &input.reverse(0).unwrap());
    device.graph.create_host_write("input", &input.reverse(0).unwrap()).unwrap();
    device.graph.create_host_read("rows", &rows).unwrap();
    let mut engine = Engine::new(device.graph.compile(&[device.program]).unwrap()).unwrap();
    engine.run(0).unwrap();
    engine.write("input", counting(WIDTH)).unwrap();
    engine.run(0).unwrap();
    assert_eq!(engine.read("rows").unwrap().to_vec::<i32>().unwrap(), made());
}

#[test]
fn a_blocked_variable_is_seen_whole_in_the_order_of_its_blocks() {
    let mut device = device();
    let input = device.input(counting(WIDTH));
    let rows = make(&mut device, Checked::default(), &input);
    let whole = device.graph.variables_of(&rows).unwrap().remove(0);
    let block = |rows: Range<i32>, first: i32| {
        rows.flat_map(move |row| (first..(first + 10).min(WIDTH as i32)).map(move |value| value + row))
    };
    let bands = [0..2, 2..3].into_iter();
    let expected = bands
        .flat_map(|rows| (0..WIDTH as i32).step_by(10).flat_map(move |first| block(rows.clone(), first)));
    assert_eq!(device.eval(&whole).to_vec::<i32>().unwrap(), Vec::from_iter(expected));
}
