//! What a model declares about its inputs and outputs.

use super::proto::{DimensionProto, ShapeProto, TensorType, TypeProto, ValueInfoProto};
use crate::{Dim, ElementType, Result};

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
}

impl ValueInfo {
    pub(crate) fn from_proto(proto: &ValueInfoProto) -> Result<Self> {
        let tensor = proto.value_type.as_ref().and_then(|value_type| value_type.tensor_type.as_ref());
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
