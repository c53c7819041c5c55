//! The checkpoint file: a signature, one protobuf message, and a checksum of that message.

use bytes::Bytes;
use indexmap::IndexMap;
use poplar_sim::{Data, ensure};
use prost::Message;
use xxhash_rust::xxh3::xxh3_64;

use crate::onnx::proto::TensorProto;
use crate::onnx::tensor;
use crate::{Array, Error, Result};

const SIGNATURE: &[u8] = b"popsim checkpoint\n";
pub(super) const FORMAT: u32 = 2;
/// Far more than can be taken, and far from overflow.
const MAX_STEPS: u64 = 1 << 48;

#[derive(Message)]
struct CheckpointProto {
    #[prost(uint32, tag = "1")]
    format: u32,
    #[prost(string, tag = "2")]
    optimizer: String,
    #[prost(uint64, tag = "3")]
    steps: u64,
    #[prost(message, repeated, tag = "4")]
    tensors: Vec<TensorProto>,
    #[prost(message, repeated, tag = "5")]
    replaced: Vec<TensorProto>,
}

pub(super) struct Checkpoint {
    pub format: u32,
    pub optimizer: String,
    pub steps: u64,
    pub tensors: IndexMap<String, Data>,
    /// Values for the file's own initializers, from which the parameters are found. A run has them if it began in
    /// format 1, which trained the initializers as they were stored.
    pub replaced: Vec<(String, Array)>,
}

impl Checkpoint {
    pub(super) fn encode(self) -> Vec<u8> {
        let tensors =
            self.tensors.into_iter().map(|(name, values)| tensor::encode(&name, &values.into())).collect();
        let replaced = self.replaced.iter().map(|(name, array)| tensor::encode(name, array)).collect();
        let message = CheckpointProto {
            format: self.format,
            optimizer: self.optimizer,
            steps: self.steps,
            tensors,
            replaced,
        }
        .encode_to_vec();
        [SIGNATURE, &message, &xxh3_64(&message).to_le_bytes()].concat()
    }

    pub(super) fn decode(bytes: Bytes) -> Result<Self> {
        const PLACE: &str = "checkpoint";
        let body =
            bytes.strip_prefix(SIGNATURE).ok_or_else(|| Error::invalid(PLACE, "this file is not one"))?;
        let whole = body
            .split_last_chunk()
            .filter(|(message, checksum)| xxh3_64(message) == u64::from_le_bytes(**checksum));
        let (message, _) = whole.ok_or_else(|| Error::invalid(PLACE, "is truncated or damaged"))?;
        let proto = CheckpointProto::decode(bytes.slice_ref(message))
            .map_err(|error| Error::invalid(PLACE, error))?;
        ensure!(
            (1..=FORMAT).contains(&proto.format),
            PLACE,
            "has format {}, but this version reads up to {FORMAT}",
            proto.format
        );
        ensure!(proto.steps < MAX_STEPS, PLACE, "claims {} steps", proto.steps);
        let entry = |proto: &TensorProto| {
            let array = tensor::decode(proto)?;
            Ok((proto.name.clone(), array.to_device(array.element_type().on_device())?))
        };
        let replaced = proto.replaced.iter().map(|proto| Ok((proto.name.clone(), tensor::decode(proto)?)));
        Ok(Self {
            format: proto.format,
            replaced: replaced.collect::<Result<_>>()?,
            tensors: proto.tensors.iter().map(entry).collect::<Result<_>>()?,
            optimizer: proto.optimizer,
            steps: proto.steps,
        })
    }
}
