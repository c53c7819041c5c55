//! Operations between the replicas of a program.

use poplar_sim::ReplicaGroups;

use super::Gather;
use super::prelude::*;

/// The sum of each input over the group. They all have one element type.
#[derive(Debug)]
pub(crate) struct AllReduce(pub ReplicaGroups);

impl Op for AllReduce {
    fn kind(&self) -> &'static str {
        "AllReduce"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(inputs.iter().copied().cloned().collect())
    }

    /// Every member has the whole gradient of the sum, and that is its own term's too.
    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        Ok(g.output_gradients.clone())
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        popops::replicas::all_reduce(cx, inputs, self.0)
    }

    fn is_foldable(&self) -> bool {
        false
    }
}

/// The input of each member, along a new first axis.
#[derive(Debug)]
pub(crate) struct AllGather(pub ReplicaGroups);

impl Op for AllGather {
    fn kind(&self) -> &'static str {
        "AllGather"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![Type::new(inputs[0].dtype, &[&[self.0.size()], &inputs[0].shape[..]].concat())])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|g, _, gradient| {
            let member = g.add(Member(self.0), &[])?;
            g.add(Gather::rows(0), &[gradient, member])
        })
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![popops::replicas::all_gather(cx, &inputs[0], self.0)?])
    }

    fn is_foldable(&self) -> bool {
        false
    }
}

/// The member's equal slice of the input's elements, or of their sum over the group. The last is filled up with zeros.
#[derive(Debug)]
pub(crate) enum ReplicaSlice {
    OwnSlice(ReplicaGroups),
    ReduceScatter(ReplicaGroups),
}

impl Op for ReplicaSlice {
    fn kind(&self) -> &'static str {
        match self {
            Self::OwnSlice(_) => "OwnSlice",
            Self::ReduceScatter(_) => "ReduceScatter",
        }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let (Self::OwnSlice(groups) | Self::ReduceScatter(groups)) = self;
        Ok(vec![Type::new(inputs[0].dtype, &[inputs[0].len().div_ceil(groups.size())])])
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![match *self {
            Self::OwnSlice(groups) => popops::replicas::own_slice(cx, &inputs[0], groups),
            Self::ReduceScatter(groups) => popops::replicas::reduce_scatter(cx, &inputs[0], groups),
        }?])
    }

    fn is_foldable(&self) -> bool {
        false
    }
}

/// The replica's position in its group.
#[derive(Debug)]
pub(crate) struct Member(pub ReplicaGroups);

impl Op for Member {
    fn kind(&self) -> &'static str {
        "Member"
    }

    fn infer(&self, _: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![Type::new(DType::U32, &[])])
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, _: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![popops::replicas::member(cx, self.0)?])
    }

    fn is_foldable(&self) -> bool {
        false
    }
}

/// A value that all members have, where each uses it for its own share of the work. So its gradient is the sum of theirs.
#[derive(Debug)]
pub(crate) struct Shared(pub ReplicaGroups);

impl Op for Shared {
    fn kind(&self) -> &'static str {
        "Shared"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![inputs[0].clone()])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.provenance.name = format!("all-reduce {}", g.provenance.name);
        g.each_input(|g, _, gradient| g.add(AllReduce(self.0), &[gradient]))
    }

    fn lower(&self, _: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(inputs.to_vec())
    }

    fn is_view(&self, _: &[&Type]) -> bool {
        true
    }

    fn can_unwind(&self) -> bool {
        true
    }

    fn unwind(&self, _: &Type, output: &Tensor) -> Result<Tensor> {
        Ok(output.clone())
    }
}
