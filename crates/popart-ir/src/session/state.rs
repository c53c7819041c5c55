//! How the host reaches the weights and the optimizer's state: on the chip or in Streaming Memory, and whole or in parts.

use poplar_sim::{Data, Engine};

use super::compile::Compiled;
use super::shares::{combine, join_slices, share, slices};
use crate::ir::{Origin, Spread, ValueId};
use crate::{Array, Result};

impl Compiled {
    /// Gives each copy of the program those first values that are not part of the one executable.
    pub(super) fn load_shares(&self, engine: &mut Engine) -> Result<()> {
        self.written_on_load.iter().try_for_each(|&source| match &self.ir[source].origin {
            Origin::Constant(values) | Origin::Weight(values) => self.write_source(engine, source, values),
            _ => Ok(()),
        })
    }

    /// A part of the state.
    pub(super) fn read(&self, engine: &Engine, name: &str) -> Result<Data> {
        let source = self.state[name][0];
        let value = &self.ir[source];
        let handle = source.handle();
        let of_copy = |copy: usize| {
            Ok(if value.is_remote {
                engine.read_remote(copy, &handle)
            } else {
                engine.read_replica(copy, &handle)
            }?)
        };
        let of_shard = |shard: usize| match &value.sliced_from {
            Some(shape) => {
                join_slices(&self.copies_of(shard).map(of_copy).collect::<Result<Vec<_>>>()?, shape)
            }
            None => of_copy(shard),
        };
        let whole = match value.shard {
            Some(split) => {
                combine(&(0..self.shards).map(of_shard).collect::<Result<Vec<_>>>()?, Spread::Split(split))?
            }
            None => of_shard(0)?,
        };
        match &value.packing {
            Some(packing) => packing.unpack(whole),
            None => Ok(whole),
        }
    }

    /// Sets a part of the state in every replica.
    pub(super) fn write(&self, engine: &mut Engine, name: &str, values: &Data) -> Result<()> {
        self.state[name].iter().try_for_each(|&source| self.write_source(engine, source, values))
    }

    fn write_source(&self, engine: &mut Engine, source: ValueId, values: &Data) -> Result<()> {
        let value = &self.ir[source];
        let handle = source.handle();
        let mut values = Array::from(values.clone()).to_device(value.ty.dtype)?;
        if let Some(packing) = &value.packing {
            values = packing.pack(&values, value.sliced_from.as_ref().unwrap_or(&value.ty.shape))?;
        }
        let replicas = self.copies / self.shards;
        for shard in 0..self.shards {
            let own = share(&values, value.shard, shard, self.shards)?;
            let by_replica =
                if value.sliced_from.is_some() { slices(&own, replicas)? } else { vec![own; replicas] };
            for (copy, values) in self.copies_of(shard).zip(by_replica) {
                if value.is_remote {
                    engine.write_remote(copy, &handle, values)?;
                } else {
                    engine.write_replica(copy, &handle, values)?;
                }
            }
        }
        Ok(())
    }

    /// The copies of the program that have this shard, one in each replica.
    fn copies_of(&self, shard: usize) -> impl Iterator<Item = usize> + use<> {
        (shard..self.copies).step_by(self.shards)
    }
}
