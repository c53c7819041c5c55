//! Streaming Memory. It is off the chip, so it is the same for both executors.

use super::Engine;
use super::control::integers;
use crate::host_memory::zeroed;
use crate::{Data, Error, Result};

impl Engine {
    /// What one replica has in the [remote buffer](crate::Graph::add_remote_buffer) of this name.
    #[doc(alias = "copyFromRemoteBuffer")]
    pub fn read_remote(&self, replica: usize, name: &str) -> Result<Data> {
        let buffer = self.remote_buffer(replica, name)?;
        Ok(self.remote[replica][buffer].clone())
    }

    /// Overwrites one replica's remote buffer, with values in its shape or as a flat list.
    #[doc(alias = "copyToRemoteBuffer")]
    pub fn write_remote(&mut self, replica: usize, name: &str, values: impl Into<Data>) -> Result<()> {
        let buffer = self.remote_buffer(replica, name)?;
        let values = values.into();
        let held = &self.remote[replica][buffer];
        values.check_fills(held.dtype(), held.shape(), format!("remote buffer `{name}`"))?;
        self.store_remote(replica, buffer, values)
    }

    pub(super) fn store_remote(&mut self, replica: usize, buffer: usize, values: Data) -> Result<()> {
        let held = &mut self.remote[replica][buffer];
        *held = values.reshape(held.shape())?;
        Ok(())
    }

    fn remote_buffer(&self, replica: usize, name: &str) -> Result<usize> {
        self.check_replica(replica)?;
        let missing = || Error::invalid(format!("remote buffer `{name}`"), "does not exist");
        self.compiled.host.remote.get_index_of(name).ok_or_else(missing)
    }
}

/// The slices of a table's first dimension that `rows` names, one after another. `fault` words an error.
pub(super) fn rows_of(table: &Data, rows: &Data, fault: impl Fn(String) -> Error) -> Result<Data> {
    let height = table.shape()[0] as i128;
    let width: usize = table.shape()[1..].iter().product();
    let rows = integers(rows);
    if let Some(row) = rows.iter().find(|row| !(-height..height).contains(row)) {
        return Err(fault(format!("index {row} is out of range for size {height}")));
    }
    let shape = [rows.len(), width];
    if table.is_splat() {
        return table
            .as_splat()
            .map_or_else(|| Data::zeros(table.dtype(), &shape), |fill| fill.splat(&shape));
    }
    let row_bytes = width * table.dtype().size();
    let mut bytes = zeroed(rows.len() * row_bytes)?;
    for (number, row) in rows.into_iter().enumerate() {
        let stored = &table.stored()[row.rem_euclid(height) as usize * row_bytes..][..row_bytes];
        bytes[number * row_bytes..][..row_bytes].copy_from_slice(stored);
    }
    Data::from_bytes(table.dtype(), &shape, bytes)
}
