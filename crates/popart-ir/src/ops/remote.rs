//! Transfers of a source that lives in Streaming Memory. It is their first input, and its tensor only gives a layout.

use poplar_sim::{Program, RemoteBuffer};

use super::Gather;
use super::prelude::*;
use crate::ir::{IoTiles, Outside};

fn buffer(site: &Site<'_>) -> RemoteBuffer {
    site.remote.expect("the first input is in Streaming Memory")
}

/// Brings all of it to the tiles.
#[derive(Debug)]
pub(crate) struct Load;

impl Op for Load {
    fn kind(&self) -> &'static str {
        "RemoteLoad"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![inputs[0].clone()])
    }

    fn lower(&self, cx: &mut Cx<'_>, site: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let loaded = cx.add_variable_like(&inputs[0], inputs[0].dtype(), "out")?;
        IoTiles::bring_in(site.io, cx, Outside::Remote, &loaded, |to| {
            Program::copy_from_remote(buffer(site), to)
        })?;
        Ok(vec![loaded])
    }

    /// So the consumers of what is loaded decide its layout, as they do for a source on the chip.
    fn can_unwind(&self) -> bool {
        true
    }

    fn unwind(&self, _: &Type, output: &Tensor) -> Result<Tensor> {
        Ok(output.clone())
    }
}

/// A [`Gather`] along the first axis, which fetches only the rows that it needs.
#[derive(Debug)]
pub(crate) struct LoadRows;

impl Op for LoadRows {
    fn kind(&self) -> &'static str {
        "RemoteGather"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Gather::rows(0).infer(inputs)
    }

    fn lower(&self, cx: &mut Cx<'_>, site: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let Type { dtype, shape } = self.infer(&site.inputs)?.remove(0);
        let rows = cx.add_linear_variable(dtype, &shape, "out")?;
        cx.push(Program::copy_rows_from_remote(buffer(site), &inputs[1], &rows));
        Ok(vec![rows])
    }
}

/// Overwrites it with the second input, as soon as that is there.
#[derive(Debug)]
pub(crate) struct Store;

impl Op for Store {
    fn kind(&self) -> &'static str {
        "RemoteStore"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![inputs[1].clone()])
    }

    fn lower(&self, cx: &mut Cx<'_>, site: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let value = &inputs[1];
        IoTiles::send_out(site.io, cx, Outside::Remote, value, |from| {
            Program::copy_to_remote(from, buffer(site))
        })?;
        Ok(vec![value.clone()])
    }

    fn is_eager(&self) -> bool {
        true
    }
}
