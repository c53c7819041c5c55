//! What a model declares about its inputs and outputs.

use bytes::Bytes;
use prost::Message;

use super::proto::{
    DimensionProto, OptionalProto, SequenceProto, ShapeProto, TensorType, TypeProto, ValueInfoProto,
};
use super::{element_name, tensor};
use crate::{Array, Dim, ElementType, Error, Result};

/// What a model declares about an input or output.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ValueInfo {
    /// Its name.
    pub name: String,
    /// Its element type. Only an output may leave that out.
    pub element_type: Option<ElementType>,
    /// Its dimensions, unless even their number is left open.
    pub dims: Option<Vec<Dim>>,
    /// Whether it is a sequence of such tensors, which are fed and returned as `NAME[0]`, `NAME[1]` and so on.
    pub is_sequence: bool,
    /// Whether it may be left out.
    pub is_optional: bool,
}

impl ValueInfo {
    pub(crate) fn tensor(name: String, element_type: Option<ElementType>, dims: Option<Vec<Dim>>) -> Self {
        Self { name, element_type, dims, is_sequence: false, is_optional: false }
    }

    /// Decodes a `.pb` file that holds such a value, and names its tensors.
    #[doc(hidden)]
    pub fn decode(&self, bytes: impl Into<Bytes>) -> Result<Vec<(String, Array)>> {
        let tensors = match (self.is_optional, self.is_sequence) {
            (false, false) => return Ok(vec![(self.name.clone(), Array::from_onnx(bytes)?.1)]),
            (false, true) => SequenceProto::decode(bytes.into()).map(|sequence| sequence.tensor_values),
            (true, false) => OptionalProto::decode(bytes.into()).map(|one| Vec::from_iter(one.tensor_value)),
            (true, true) => OptionalProto::decode(bytes.into())
                .map(|one| one.sequence_value.unwrap_or_default().tensor_values),
        };
        let tensors = tensors.map_err(|error| Error::invalid("not an ONNX sequence or optional", error))?;
        let name =
            |position| if self.is_sequence { element_name(&self.name, position) } else { self.name.clone() };
        tensors
            .iter()
            .enumerate()
            .map(|(position, proto)| Ok((name(position), tensor::decode(proto)?)))
            .collect()
    }

    pub(crate) fn from_proto(proto: &ValueInfoProto) -> Result<Self> {
        let outer = proto.value_type.as_ref();
        let in_optional = outer.and_then(|ty| ty.optional_type.as_ref()?.elem_type.as_deref());
        let in_sequence =
            in_optional.or(outer).and_then(|ty| ty.sequence_type.as_ref()?.elem_type.as_deref());
        let tensor = in_sequence.or(in_optional).or(outer).and_then(|ty| ty.tensor_type.as_ref());
        let dim = |dim: &DimensionProto| match (
            dim.dim_value.and_then(|size| usize::try_from(size).ok()),
            &dim.dim_param,
        ) {
            (Some(size), _) => Dim::Fixed(size),
            (None, Some(name)) if !matches!(&**name, "" | "?") => Dim::Named(name.clone()),
            _ => Dim::Unnamed,
        };
        let declared = tensor
            .filter(|tensor| tensor.elem_type != 0)
            .map(|tensor| ElementType::from_onnx(tensor.elem_type.into()));
        Ok(Self {
            name: proto.name.clone(),
            element_type: declared.transpose().map_err(|error| error.within(format!("`{}`", proto.name)))?,
            dims: tensor
                .and_then(|tensor| tensor.shape.as_ref())
                .map(|shape| shape.dim.iter().map(dim).collect()),
            is_sequence: in_sequence.is_some(),
            is_optional: in_optional.is_some(),
        })
    }

    pub(crate) fn to_proto(&self) -> ValueInfoProto {
        let dim = |dim: &Dim| DimensionProto {
            denotation: Default::default(),
            dim_value: if let Dim::Fixed(size) = dim { Some(*size as i64) } else { None },
            dim_param: if let Dim::Named(name) = dim { Some(name.clone()) } else { None },
        };
        let shape = self.dims.as_ref().map(|dims| ShapeProto { dim: dims.iter().map(dim).collect() });
        let tensor_type =
            self.element_type.map(|element_type| TensorType { elem_type: element_type.to_onnx(), shape });
        ValueInfoProto {
            name: self.name.clone(),
            value_type: Some(TypeProto { tensor_type, ..TypeProto::default() }),
            ..ValueInfoProto::default()
        }
    }
}
