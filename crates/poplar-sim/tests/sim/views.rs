//! Views against an oracle that keeps one number per element.

use std::collections::HashSet;

use poplar_sim::kit::Broadcast;
use poplar_sim::ndarray::{ArrayD, Axis, Slice, concatenate};
use poplar_sim::{DType, Data, Error, Graph, Part, Program, Target, Tensor, Vertices};
use proptest::prelude::*;
use test_device::{Device, error_of};

use crate::codelets::Add;

/// A view, and the identity of each of its elements.
#[derive(Clone)]
struct Pair(Tensor, ArrayD<i32>);

/// A kind of view and three numbers that choose its arguments.
type Move = (u8, usize, usize, usize);

fn apply(Pair(tensor, oracle): Pair, (kind, a, b, c): Move) -> Pair {
    let shape = tensor.shape().to_vec();
    let (rank, len) = (shape.len(), tensor.len());
    let reshaped =
        |shape: &[usize]| Pair(tensor.reshape(shape).unwrap(), oracle.to_shape(shape).unwrap().to_owned());
    if rank == 0 {
        return reshaped(&[1]);
    }
    let axis = a % rank;
    let size = shape[a % rank];
    let along = |slice: Slice| oracle.slice_axis(Axis(axis), slice).to_owned();
    let start = b % size;
    let range = start..start + 1 + c % (size - start);
    match kind {
        0 => Pair(tensor.slice(axis, range.clone()).unwrap(), along(range.into())),
        1 => Pair(tensor.reverse(axis).unwrap(), along(Slice::new(0, None, -1))),
        2 => {
            Pair(tensor.subsample(axis, 1 + b % 3).unwrap(), along(Slice::new(0, None, 1 + (b % 3) as isize)))
        }
        3 if rank > 1 => {
            Pair(tensor.index(b % shape[0]).unwrap(), oracle.index_axis(Axis(0), b % shape[0]).to_owned())
        }
        4 if len < 500 => {
            let copies = vec![oracle.view(); 2 + b % 2];
            Pair(tensor.broadcast(axis, copies.len()).unwrap(), concatenate(Axis(axis), &copies).unwrap())
        }
        5 if len < 500 => {
            let joined = Tensor::concat(&[tensor.slice(axis, range.clone()).unwrap(), tensor.clone()], axis);
            Pair(
                joined.unwrap(),
                concatenate(Axis(axis), &[along(range.into()).view(), oracle.view()]).unwrap(),
            )
        }
        6 => {
            let halves = [tensor.slice(axis, start..size).unwrap(), tensor.slice(axis, 0..start).unwrap()];
            let rotated =
                concatenate(Axis(axis), &[along((start..).into()).view(), along((..start).into()).view()]);
            Pair(Tensor::concat(&halves, axis).unwrap(), rotated.unwrap())
        }
        7 | 8 => {
            let divisor = |n: usize, pick: usize| {
                (1..=n).filter(|d| n.is_multiple_of(*d)).cycle().nth(pick % 16).unwrap()
            };
            let first = divisor(len, b);
            reshaped(&[first, divisor(len / first, c), len / first / divisor(len / first, c)])
        }
        _ => {
            let mut order: Vec<_> = (0..rank).collect();
            order.swap(axis, b % rank);
            Pair(tensor.dim_shuffle(&order).unwrap(), oracle.permuted_axes(order))
        }
    }
}

fn numbered(shape: &[usize]) -> ArrayD<i32> {
    ArrayD::from_shape_vec(shape, (0..shape.iter().product::<usize>() as i32).collect()).unwrap()
}

fn view_of(tensor: &Tensor, moves: &[Move]) -> Pair {
    moves.iter().fold(Pair(tensor.clone(), numbered(tensor.shape())), |pair, &step| apply(pair, step))
}

fn elements(part: &Part) -> impl Iterator<Item = usize> {
    part.intervals().into_iter().flatten()
}

fn shapes() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(1_usize..9, 1..4)
}

fn moves() -> impl Strategy<Value = Vec<Move>> {
    prop::collection::vec((0_u8..11, 0_usize..64, 0_usize..64, 0_usize..64), 0..7)
}

proptest! {
    #![proptest_config(test_device::seeded(1500))]

    #[test]
    fn a_view_has_the_oracles_elements(shape in shapes(), first in moves(), second in moves()) {
        let graph = Graph::new(Target::ipu2()).unwrap();
        let constant = graph.add_constant(numbered(&shape), "c");
        let Pair(view, oracle) = view_of(&constant, &first);
        let Pair(other, other_oracle) = view_of(&constant, &second);
        prop_assert_eq!(graph.constant_values(&view).unwrap(), Some(Data::from(oracle.view())));

        let distinct: HashSet<_> = oracle.iter().collect();
        let has_aliases = distinct.len() < oracle.len();
        prop_assert_eq!(view.contains_aliases(), has_aliases);
        prop_assert_eq!(view.conflicts_with(&other), has_aliases || other_oracle.iter().any(|id| distinct.contains(id)));
        prop_assert_eq!(view.is_contiguous(), oracle.iter().zip(oracle.iter().skip(1)).all(|(a, b)| a + 1 == *b));
    }

    #[test]
    fn mappings_are_set_and_read_through_views(shape in shapes(), sets in prop::collection::vec(moves(), 1..6), read in moves()) {
        let graph = Graph::new(Target::ipu2()).unwrap();
        let variable = graph.add_variable(DType::I32, &shape, "v").unwrap();
        let mut homes = vec![None; variable.len()];
        for (number, moves) in sets.iter().enumerate() {
            let Pair(view, oracle) = view_of(&variable, moves);
            graph.set_tile_mapping(&view, number % 4).unwrap();
            oracle.iter().for_each(|&id| homes[id as usize] = Some(number % 4));
        }
        let Pair(view, oracle) = view_of(&variable, &read);
        let expected: Vec<_> = oracle.iter().map(|&id| homes[id as usize]).collect();
        for tensor in [view.clone(), graph.add_variable_like(&view, DType::F16, "clone").unwrap()] {
            let mapping = graph.tile_mapping(&tensor).unwrap();
            let mut found = vec![Some(99); view.len()];
            elements(&mapping.unmapped).for_each(|index| found[index] = None);
            mapping.tiles.iter().for_each(|(tile, part)| elements(part).for_each(|index| found[index] = Some(*tile)));
            prop_assert_eq!(&found, &expected);
            prop_assert_eq!(mapping.is_complete, !expected.contains(&None));
        }
    }

    #[test]
    fn copies_and_vertices_move_the_oracles_elements(shape in shapes(), mapped in moves(), read in moves(), written in moves()) {
        let mut device = Device::new(5);
        let source = device.scattered_input(numbered(&shape));
        let target = device.scattered_input(-numbered(&shape));
        device.graph.set_tile_mapping(&view_of(&source, &mapped).0, 3).unwrap();
        device.graph.set_tile_mapping(&view_of(&target, &mapped).0, 1).unwrap();
        let Pair(from, from_ids) = view_of(&source, &read);
        let Pair(to, to_ids) = view_of(&target, &written);

        // A copy into a clone, then vertices that each read the same view and write where the clone lies.
        let copy = device.graph.add_variable_like(&from, DType::I32, "copy").unwrap();
        let sum = device.graph.add_linear_variable(DType::I32, from.shape(), "sum").unwrap();
        device.program.push(Program::copy(&from, &copy));
        let mut vertices = Vertices::new(Add { cycles: 1 }, [&from, &sum]);
        device.graph.tile_parts(&copy).unwrap().iter().for_each(|(tile, part)| vertices.add(*tile, [part, part], 7));
        device.cx().execute("add", vertices).unwrap();

        let mut expected: Vec<i32> = (0..target.len() as i32).map(|id| -id).collect();
        if !to.contains_aliases() {
            let len = from.len().min(to.len());
            let from = from.flatten().slice(0, 0..len).unwrap();
            let to = to.flatten().slice(0, 0..len).unwrap();
            device.program.push(Program::copy(&from, &to));
            from_ids.iter().zip(&to_ids).for_each(|(&value, &id)| expected[id as usize] = value);
        }
        let run = device.run(&[&copy, &sum, &target.flatten()]);
        prop_assert_eq!(run.outputs, [from_ids.clone().into(), (from_ids + 7).into(), Data::from(expected)]);
    }
}

#[test]
fn bad_views_say_what_is_wrong() {
    let graph = Graph::new(Target::ipu2()).unwrap();
    let x = graph.add_variable(DType::F32, &[2, 3], "x").unwrap();
    let halves = graph.add_variable(DType::F16, &[2, 3], "halves").unwrap();
    assert_eq!(error_of(x.slice(1, 2..4)), "slice: 2..4 is out of range for axis 1 of f32[2, 3]");
    assert_eq!(error_of(x.reverse(2)), "reverse: f32[2, 3] has no axis 2");
    assert_eq!(error_of(x.reshape(&[4])), "reshape: f32[2, 3] cannot become [4]");
    assert!(error_of(x.dim_shuffle(&[0, 0])).contains("not a permutation"));
    assert!(error_of(x.broadcast_to(&[2, 4])).contains("cannot stretch"));
    assert!(error_of(x.subsample(0, 0)).contains("at least 1"));
    assert!(error_of(x.broadcast(0, usize::MAX)).contains("more than 2^48"));
    assert!(error_of(Tensor::concat(&[x.clone(), halves], 0)).contains("cannot be joined"));
    assert!(error_of(Graph::new(Target::ipu2()).unwrap().set_tile_mapping(&x, 0)).contains("another graph"));
}

#[test]
fn empty_tensors_and_scalars_are_ordinary() {
    let mut device = Device::new(4);
    let scalar = device.input(Data::scalar(7_i32));
    let row = device.input([1, 2, 3]);
    let empty = row.slice(0, 3..3).unwrap().reverse(0).unwrap();
    let joined = Tensor::concat(&[empty.clone(), scalar.flatten(), row], 0).unwrap();
    device.program.push(Program::copy(&empty, &empty));
    let run = device.run(&[&scalar, &empty, &joined]);
    assert_eq!(run.outputs, [Data::scalar(7_i32), Vec::<i32>::new().into(), [7, 1, 2, 3].into()]);
}

/// With a billion elements, this would not end if any pass looked at each.
#[test]
fn a_huge_transpose_is_mapped_copied_and_refused_without_touching_elements() {
    let graph = Graph::new(Target::ipu2().with_tiles_per_ipu(128)).unwrap();
    let x = graph.add_variable(DType::F16, &[32768, 32768], "x").unwrap();
    let transposed = x.dim_shuffle(&[1, 0]).unwrap();
    graph.map_tensor_linearly(&transposed).unwrap();
    assert_eq!(graph.tile_parts(&transposed).unwrap()[1].1.intervals(), [1 << 23..2 << 23; 1]);
    let y = graph.add_linear_variable(DType::F16, x.shape(), "y").unwrap();
    let Err(Error::OutOfMemory(profile)) = graph.compile(&[Program::copy(&x, &y)]) else {
        panic!("it cannot fit")
    };
    assert_eq!(profile.exchange_bytes, (2 << 30) / 128 * 127);
}

#[test]
fn appending_in_a_loop_and_deep_chains_do_not_overflow_the_stack() {
    let graph = Graph::new(Target::ipu2()).unwrap();
    let mut joined = graph.add_constant([0_i32], "first");
    for value in 1..30_000 {
        joined = Tensor::concat(&[joined, graph.add_constant([value], "next")], 0).unwrap();
    }
    assert_eq!(graph.constant_values(&joined.slice(0, 3..6).unwrap()).unwrap(), Some([3, 4, 5].into()));

    let mut deep = graph.add_constant([1, 2, 3, 4, 5, 6], "deep");
    for _ in 0..100_000 {
        deep = deep.reshape(&[2, 3]).unwrap().dim_shuffle(&[1, 0]).unwrap();
    }
    // This shuffle of six elements has period four.
    assert_eq!(graph.constant_values(&deep.flatten()).unwrap(), Some([1, 2, 3, 4, 5, 6].into()));
}

proptest! {
    #![proptest_config(test_device::seeded(500))]

    #[test]
    fn repeats_lead_from_each_element_to_the_one_that_is_broadcast_to_it(shape in shapes(), ones: u8, mapped in moves()) {
        let graph = Graph::new(Target::ipu2()).unwrap();
        let small: Vec<_> = shape.iter().enumerate().map(|(axis, &size)| if ones >> axis & 1 == 1 { 1 } else { size }).collect();
        let stretched = graph.add_constant(numbered(&small), "small").broadcast_to(&shape).unwrap();
        prop_assert_eq!(stretched.unbroadcast().shape().to_vec(), small.clone());

        let large = graph.add_variable(DType::I32, &shape, "large").unwrap();
        graph.set_tile_mapping(&large, 0).unwrap();
        graph.set_tile_mapping(&view_of(&large, &mapped).0, 1).unwrap();
        let oracle: Vec<i32> = numbered(&small).broadcast(shape.clone()).unwrap().iter().copied().collect();
        let in_order = |part: &Part| {
            let mut indices = vec![0; part.len()];
            part.runs().for_each(|(at, run)| run.enumerate().for_each(|(offset, index)| indices[at + offset] = index));
            indices
        };
        for (_, part) in graph.tile_parts(&large).unwrap() {
            let (sources, repeats) = Broadcast::new(&small, &shape).unwrap().sources(&part);
            let sources = in_order(&sources);
            let mut found = vec![-1; part.len()];
            repeats.for_each_run(|run, first, step| run.enumerate().for_each(|(offset, at)| found[at] = sources[first + offset * step] as i32));
            prop_assert_eq!(found, in_order(&part).into_iter().map(|index| oracle[index]).collect::<Vec<_>>());
        }
    }
}
