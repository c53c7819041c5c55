//! The copies around an exchange, and operands that are rearranged before they are multicast.

use poplar_sim::ndarray::{Array2, s};
use poplar_sim::{DType, Data, Part, Profile, Program, Tensor, Vertices};
use proptest::prelude::*;
use test_device::{Device, seeded};

use crate::codelets::Add;

/// Copies the first `width` columns of so many `rows` of 16-bit numbers to another tile.
fn columns(rows: usize, width: usize) -> Profile {
    let values = Array2::from_shape_fn((rows, 16), |(row, column)| (row * 16 + column) as u16);
    let mut device = Device::new(2);
    let from = device.input_on(0, values.clone()).slice(1, 0..width).unwrap();
    let to = device.graph.add_variable(DType::U16, from.shape(), "to").unwrap();
    device.graph.set_tile_mapping(&to, 1).unwrap();
    device.program.push(Program::copy(&from, &to));
    let run = device.run(&[&to]);
    assert_eq!(run.outputs[0], Data::from(values.slice(s![.., ..width])));
    run.profile
}

#[test]
fn a_few_runs_of_whole_words_each_have_an_instruction() {
    let profile = columns(100, 4);
    let [sender, receiver] = [0, 1].map(|tile| profile.memory.tiles[tile]);
    assert_eq!((profile.cycles.compute, sender.exchange_code, sender.temporaries), (0, 100 * 4, 0));
    // The receiver's side is one run, so it picks the sender and an address. As much again sends it to the host.
    assert_eq!(receiver.exchange_code, 2 * 8);
}

#[test]
fn many_runs_and_ragged_ones_are_first_copied_together() {
    let many = columns(1000, 4);
    let start = 82 + 206;
    assert_eq!(many.cycles.compute, start + 8000 / 8 + 1000 * 6);
    assert_eq!((many.memory.tiles[0].exchange_code, many.memory.tiles[0].temporaries), (4, 8000));

    let ragged = columns(100, 3);
    assert_eq!(ragged.cycles.compute, start + 498 + 100 * 20);
    assert_eq!(ragged.exchange_bytes, 600);
}

/// Has the last `users` tiles each add 1 to all of a matrix, which lies in strips of `width` columns on the first ones.
fn multicast([rows, strips, width, users]: [usize; 4]) -> Profile {
    let values = Array2::from_shape_fn((rows, strips * width), |(row, column)| (row * 1000 + column) as i32);
    let mut device = Device::new(strips + users);
    let strip = |tile: usize| device.input_on(tile, values.slice(s![.., tile * width..(tile + 1) * width]));
    let matrix = Tensor::concat(&(0..strips).map(strip).collect::<Vec<_>>(), 1).unwrap();
    let sums = device.graph.add_variable(DType::I32, &[users, matrix.len()], "sums").unwrap();
    let mut vertices = Vertices::new(Add { cycles: 1 }, [&matrix, &sums]);
    for user in 0..users {
        device.graph.set_tile_mapping(&sums.index(user).unwrap(), strips + user).unwrap();
        let whole = Part::range(0..matrix.len());
        vertices.add(strips + user, [&whole, &whole.shifted(user * matrix.len())], 1);
    }
    device.cx().execute("add", vertices).unwrap();
    let run = device.run(&[&sums]);
    assert_eq!(run.outputs[0].to_vec::<i32>().unwrap(), Vec::from_iter(&values + 1).repeat(users));
    run.profile
}

#[test]
fn a_scattered_operand_is_pieced_together_once_for_all_its_users() {
    let bytes = 80 * 8 * 4 * 4;
    let relayed = multicast([80, 8, 4, 10]);
    // Each user collects a tenth, and has the other nine from its fellows.
    assert_eq!((relayed.exchange_bytes, relayed.cycles.sync), (bytes + 9 * bytes, 2 * 90));
    let code = relayed.memory.tiles[8].exchange_code;
    assert!(code < 80 * 8 * 4 / 4, "{code}");

    assert_eq!(multicast([8, 8, 40, 10]).cycles.sync, 90);
}

proptest! {
    #![proptest_config(seeded(24))]

    /// The device also checks that the strict executor moves the bytes that were costed.
    #[test]
    fn a_relay_delivers_every_element(rows in 1..200_usize, strips in 1..9_usize, width in 1..6_usize, users in 1..12_usize) {
        multicast([rows, strips, width, users]);
    }
}
