//! Changes one field of a protobuf message and keeps every length right, which changes of single bytes seldom do.

use libfuzzer_sys::fuzzer_mutate;
use prost::encoding::{decode_varint, encode_varint};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

const EXTREMES: [i64; 9] =
    [1 << 16, (1 << 31) - 1, 1 << 31, 1 << 32, 1 << 40, 1 << 62, i64::MAX, i64::MIN, -(1 << 32)];

#[derive(Clone)]
enum Value {
    Number(u64),
    Fixed(Vec<u8>),
    Bytes(Vec<u8>),
}

type Fields = Vec<(u64, Value)>;

fn parse(mut bytes: &[u8]) -> Option<Fields> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let key = decode_varint(&mut bytes).ok().filter(|key| (1..32).contains(&(key >> 3)))?;
        let value = match key & 7 {
            0 => Value::Number(decode_varint(&mut bytes).ok()?),
            2 => {
                let len = decode_varint(&mut bytes).ok()? as usize;
                Value::Bytes(bytes.split_off(..len)?.to_vec())
            }
            5 => Value::Fixed(bytes.split_off(..4)?.to_vec()),
            _ => return None,
        };
        fields.push((key, value));
    }
    Some(fields).filter(|fields| !fields.is_empty())
}

fn encode(fields: Fields) -> Vec<u8> {
    let mut out = Vec::new();
    for (key, value) in fields {
        encode_varint(key, &mut out);
        match value {
            Value::Number(number) => encode_varint(number, &mut out),
            Value::Fixed(bytes) => out.extend(bytes),
            Value::Bytes(bytes) => {
                encode_varint(bytes.len() as u64, &mut out);
                out.extend(bytes);
            }
        }
    }
    out
}

/// How many fields there are in a value, itself included.
fn count(value: &Value, depth: usize) -> usize {
    let inner = if let (Value::Bytes(bytes), 0..32) = (value, depth) { parse(bytes) } else { None };
    1 + inner.iter().flatten().map(|(_, value)| count(value, depth + 1)).sum::<usize>()
}

fn number(rng: &mut SmallRng) -> i64 {
    match rng.random_range(0..4) {
        0 => EXTREMES[rng.random_range(0..EXTREMES.len())],
        1 => rng.random_range(0..28),
        _ => rng.random_range(-2..5),
    }
}

/// Changes the field that comes `position`th, counting those within others.
fn change(mut fields: Fields, mut position: usize, depth: usize, rng: &mut SmallRng) -> Fields {
    let mut at = 0;
    while let Some(rest) = position.checked_sub(count(&fields[at].1, depth)) {
        (at, position) = (at + 1, rest);
    }
    match (&mut fields[at].1, rng.random_range(0..10)) {
        (Value::Bytes(bytes), _) if position > 0 => {
            *bytes = encode(change(parse(bytes).unwrap(), position - 1, depth + 1, rng));
        }
        (_, 0) => drop(fields.remove(at)),
        (_, 1) => fields.insert(at, fields[at].clone()),
        (Value::Number(value), _) => *value = number(rng) as u64,
        (Value::Fixed(bytes), 2) => *bytes = f32::NAN.to_le_bytes().into(),
        (Value::Fixed(bytes), _) => *bytes = (number(rng) as f32).to_le_bytes().into(),
        (Value::Bytes(bytes), 2..8) if !bytes.is_empty() && bytes.len().is_multiple_of(8) => {
            let start = rng.random_range(0..bytes.len() / 8) * 8;
            bytes[start..][..8].copy_from_slice(&number(rng).to_le_bytes());
        }
        (Value::Bytes(bytes), _) => {
            let len = bytes.len();
            bytes.resize(len + 8, 0);
            let len = fuzzer_mutate(bytes, len, len + 8);
            bytes.truncate(len);
        }
    }
    fields
}

/// A mutator for libFuzzer, which leaves one turn in eight to its own.
pub fn mutate_message(data: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
    let rng = &mut SmallRng::seed_from_u64(seed.into());
    let changed = parse(&data[..size]).filter(|_| rng.random_ratio(7, 8)).map(|fields| {
        let position = rng.random_range(0..fields.iter().map(|(_, value)| count(value, 0)).sum());
        encode(change(fields, position, 0, rng))
    });
    match changed.filter(|changed| changed.len() <= max_size) {
        Some(changed) => {
            data[..changed.len()].copy_from_slice(&changed);
            changed.len()
        }
        None => fuzzer_mutate(data, size, max_size),
    }
}
