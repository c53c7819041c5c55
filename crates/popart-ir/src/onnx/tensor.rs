//! Tensors in ONNX files: their types and their several encodings.

use bytes::Bytes;
use poplar_sim::{DType, ensure};
use prost::Message;

use super::proto::{GraphProto, SparseTensorProto, TensorProto};
use crate::array::{from_bytes, integers};
use crate::limits::{checked_len, sizes};
use crate::{Array, ElementType, Error, Result};

const _: () = assert!(cfg!(target_endian = "little"), "raw tensor data is used without swapping bytes");

/// ONNX's names of element types, by their number.
pub(crate) const TYPE_NAMES: [&str; 27] = [
    "UNDEFINED",
    "FLOAT",
    "UINT8",
    "INT8",
    "UINT16",
    "INT16",
    "INT32",
    "INT64",
    "STRING",
    "BOOL",
    "FLOAT16",
    "DOUBLE",
    "UINT32",
    "UINT64",
    "COMPLEX64",
    "COMPLEX128",
    "BFLOAT16",
    "FLOAT8E4M3FN",
    "FLOAT8E4M3FNUZ",
    "FLOAT8E5M2",
    "FLOAT8E5M2FNUZ",
    "UINT4",
    "INT4",
    "FLOAT4E2M1",
    "FLOAT8E8M0",
    "UINT2",
    "INT2",
];

const SUPPORTED: [(i32, ElementType); 23] = [
    (1, ElementType::Device(DType::F32)),
    (2, ElementType::Device(DType::U8)),
    (3, ElementType::Device(DType::I8)),
    (4, ElementType::Device(DType::U16)),
    (5, ElementType::Device(DType::I16)),
    (6, ElementType::Device(DType::I32)),
    (7, ElementType::Device(DType::I64)),
    (9, ElementType::Device(DType::Bool)),
    (10, ElementType::Device(DType::F16)),
    (11, ElementType::F64),
    (12, ElementType::Device(DType::U32)),
    (13, ElementType::Device(DType::U64)),
    (16, ElementType::Device(DType::BF16)),
    (17, ElementType::Device(DType::F8E4M3FN)),
    (18, ElementType::Device(DType::F8E4M3FNUZ)),
    (19, ElementType::Device(DType::F8E5M2)),
    (20, ElementType::Device(DType::F8E5M2FNUZ)),
    (21, ElementType::Device(DType::U4)),
    (22, ElementType::Device(DType::I4)),
    (23, ElementType::Device(DType::F4E2M1)),
    (24, ElementType::Device(DType::F8E8M0)),
    (25, ElementType::Device(DType::U2)),
    (26, ElementType::Device(DType::I2)),
];

impl ElementType {
    pub(crate) fn from_onnx(number: i64) -> Result<Self> {
        let found = SUPPORTED.iter().find(|(supported, _)| i64::from(*supported) == number);
        found.map(|&(_, element_type)| element_type).ok_or_else(|| {
            let name = usize::try_from(number).ok().and_then(|number| TYPE_NAMES.get(number));
            Error::invalid(
                format!("element type {}", name.map_or(number.to_string(), |name| name.to_string())),
                "is not supported",
            )
        })
    }

    pub(crate) fn to_onnx(self) -> i32 {
        SUPPORTED.iter().find(|(_, element_type)| *element_type == self).map_or(0, |&(number, _)| number)
    }
}

impl Array {
    /// Decodes an ONNX `.pb` tensor, and returns it with its name.
    pub fn from_onnx(bytes: impl Into<Bytes>) -> Result<(String, Self)> {
        let proto =
            TensorProto::decode(bytes.into()).map_err(|error| Error::invalid("not an ONNX tensor", error))?;
        Ok((proto.name.clone(), decode(&proto)?))
    }

    /// Encodes this as an ONNX `.pb` tensor.
    pub fn to_onnx(&self, name: &str) -> Vec<u8> {
        encode(name, self).encode_to_vec()
    }
}

/// The size of the elements that a tensor claims to have.
pub(crate) fn byte_len(proto: &TensorProto) -> Result<usize> {
    let dtype = ElementType::from_onnx(proto.data_type.into())?.on_device();
    Ok(stored_bytes(dtype, checked_len(&sizes("shape", &proto.dims)?)?))
}

/// Codes of under a byte share bytes.
fn stored_bytes(dtype: DType, len: usize) -> usize {
    if dtype.bits() < 8 { len.div_ceil(8 / dtype.bits()) } else { len * dtype.size() }
}

/// A byte for each code.
fn unpacked(dtype: DType, shape: &[usize], packed: &[u8]) -> Result<Bytes> {
    let len = checked_len(shape)?;
    let held = packed.len();
    let needed = stored_bytes(dtype, len);
    ensure!(needed == held, format!("{dtype}{shape:?}"), "needs {needed} bytes but has {held}");
    let mask = u8::MAX >> (8 - dtype.bits());
    let codes = |&byte: &u8| (0..8).step_by(dtype.bits()).map(move |shift| byte >> shift & mask);
    Ok(packed.iter().flat_map(codes).take(len).collect())
}

fn packed(array: &Array) -> Bytes {
    match array {
        Array::Device(codes) if codes.dtype().bits() < 8 => {
            let row = codes.reshape(&[codes.len()]).and_then(|row| popops::pack(&row));
            row.expect("the codes have under a byte").to_bytes()
        }
        _ => array.to_bytes(),
    }
}

pub(crate) fn decode(proto: &TensorProto) -> Result<Array> {
    let element_type = ElementType::from_onnx(proto.data_type.into())?;
    let shape = sizes("shape", &proto.dims)?;
    ensure!(
        !proto.is_external(),
        "external data",
        "can only be found for a model that is loaded from a file"
    );
    let low_bytes = |value: &i32| value.to_le_bytes().into_iter().take(element_type.size());
    let bytes = match (&proto.raw_data, proto.data_type) {
        (Some(raw), _) if !raw.is_empty() => raw.clone(),
        (_, 1) => Bytes::copy_from_slice(bytemuck::cast_slice(&proto.float_data)),
        (_, 7) => Bytes::copy_from_slice(bytemuck::cast_slice(&proto.int64_data)),
        (_, 11) => Bytes::copy_from_slice(bytemuck::cast_slice(&proto.double_data)),
        (_, 12 | 13) => proto
            .uint64_data
            .iter()
            .flat_map(|value| value.to_le_bytes().into_iter().take(element_type.size()))
            .collect(),
        _ => proto.int32_data.iter().flat_map(low_bytes).collect(),
    };
    let dtype = element_type.on_device();
    from_bytes(element_type, &shape, if dtype.bits() < 8 { unpacked(dtype, &shape, &bytes)? } else { bytes })
}

/// Turns the sparse initializers of `graph`, and of the graphs within it, into ordinary ones.
pub(crate) fn write_out_sparse(graph: &mut GraphProto) -> Result<()> {
    for sparse in std::mem::take(&mut graph.sparse_initializer) {
        let name = sparse.values.as_ref().map_or("", |values| &values.name);
        let array = decode_sparse(&sparse).map_err(|error| error.within(format!("initializer `{name}`")))?;
        graph.initializer.push(encode(name, &array));
    }
    let attributes = graph.node.iter_mut().flat_map(|node| &mut node.attribute);
    attributes.filter_map(|attribute| attribute.g.as_mut()).try_for_each(write_out_sparse)
}

/// The dense array that a sparse tensor stands for.
pub(crate) fn decode_sparse(proto: &SparseTensorProto) -> Result<Array> {
    const PLACE: &str = "sparse tensor";
    const MAX_BYTES: usize = 1 << 30;
    let part = |part: &Option<TensorProto>| {
        decode(part.as_ref().ok_or_else(|| Error::invalid(PLACE, "lacks values or indices"))?)
    };
    let values = part(&proto.values)?;
    let indices = part(&proto.indices)?;
    let shape = sizes("shape", &proto.dims)?;
    let size = values.element_type().size();
    let len = checked_len(&shape)?;
    ensure!(len * size <= MAX_BYTES, PLACE, "would take {} bytes, and the limit is {MAX_BYTES}", len * size);
    // Each index is either one flat position or a row of coordinates.
    let radices = if indices.shape().len() == 2 { shape.clone() } else { vec![len] };
    let indices = integers(&indices.to_device(DType::I64)?).unwrap_or_default();
    let stored = values.to_bytes();
    ensure!(
        indices.len() * size == stored.len() * radices.len() && !radices.is_empty(),
        PLACE,
        "needs one index for each value"
    );
    let mut dense = vec![0; len * size];
    for (coordinates, value) in indices.chunks(radices.len()).zip(stored.chunks(size)) {
        let inside = coordinates.iter().zip(&radices).all(|(at, &radix)| (0..radix as i128).contains(at));
        ensure!(inside, PLACE, "index {coordinates:?} is outside {shape:?}");
        let position =
            coordinates.iter().zip(&radices).fold(0, |position, (&at, radix)| position * radix + at as usize);
        dense[position * size..][..size].copy_from_slice(value);
    }
    from_bytes(values.element_type(), &shape, dense.into())
}

pub(crate) fn encode(name: &str, array: &Array) -> TensorProto {
    TensorProto {
        name: name.into(),
        dims: array.shape().iter().map(|&size| size as i64).collect(),
        data_type: array.element_type().to_onnx(),
        raw_data: Some(packed(array)),
        ..TensorProto::default()
    }
}
