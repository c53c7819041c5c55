//! A saved profile, and everything that shows one.
#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use poplar_sim::Profile;

const NUMBERS: [&str; 7] =
    ["0", "1", "3", "4294967295", "9223372036854775808", "18446744073709551615", "-1e308"];

// Half of the turns put another number in the place of one, and so leave the JSON whole.
fuzz_mutator!(|data: &mut [u8], size: usize, max: usize, seed: u32| {
    let choice = seed as usize % (2 * NUMBERS.len());
    let seed = seed as usize / (2 * NUMBERS.len());
    let starts: Vec<_> =
        (1..size).filter(|&at| data[at].is_ascii_digit() && b":[,".contains(&data[at - 1])).collect();
    let (Some(number), Some(&start)) = (NUMBERS.get(choice), starts.get(seed % starts.len().max(1))) else {
        return fuzzer_mutate(data, size, max);
    };
    let end = (start..size).find(|&at| b",]}".contains(&data[at])).unwrap_or(size);
    let changed = [&data[..start], number.as_bytes(), &data[end..size]].concat();
    let len = changed.len().min(max);
    data[..len].copy_from_slice(&changed[..len]);
    len
});

fuzz_target!(|text: &str| {
    let Ok(profile) = Profile::from_json(text) else { return };
    popsim_report::summary(&profile);
    popsim_report::comparison(&profile, &profile);
    popsim_report::html(&profile, Some(&profile));
    popsim_report::trace(&profile);
    poplar_sim::Error::OutOfMemory(profile.into()).to_string();
});
