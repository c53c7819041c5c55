//! Starting one vertex, which both executors do alike.

use half::f16;

use super::EngineOptions;
use crate::graph::Label;
use crate::rounding::scramble;
use crate::vertex::Slice;
use crate::vertices::{Group, Params};
use crate::view::Repeats;
use crate::{DType, Fault, HalfUnit, Result, Vertex};

/// What the vertices of a step have to report, if none has a fault.
#[derive(Clone, Default)]
pub(super) struct Findings {
    /// Cycles beyond their estimates, by tile.
    pub added_cycles: Vec<(u32, u64)>,
    pub overflowed: bool,
}

/// The cycles that one vertex added, and whether it overflowed half precision.
pub(super) type Ending = (u64, bool);

/// What the vertices of one run of a step share.
#[derive(Clone, Copy)]
pub(super) struct Launch {
    pub options: EngineOptions,
    pub seed: u64,
}

/// One vertex of a step.
#[derive(Clone, Copy)]
pub(super) struct Site<'a> {
    pub group: &'a Group,
    pub row: usize,
    /// Its position among all the step's vertices.
    pub number: usize,
}

/// One call of a codelet, for one vertex or for several that are merged.
pub(super) struct Call<'a> {
    pub group: &'a Group,
    pub params: Params<'a>,
    pub bounds: &'a [u32],
    pub repeats: &'a [Option<Repeats>],
}

/// What some of a step's vertices have to report.
#[derive(Default)]
pub(super) struct Outcome {
    findings: Findings,
    /// The vertex's number and tile, and what went wrong.
    fault: Option<(usize, u32, Fault)>,
}

impl Launch {
    /// Runs a vertex on `slices`, which it leaves empty for the next.
    #[inline]
    pub(super) fn run<'a>(&self, site: Site<'a>, slices: &mut Vec<Slice<'a>>) -> Result<Ending, Fault> {
        let Site { group, row, number } = site;
        let call = Call {
            group,
            params: Params::Row(row),
            bounds: group.relative_bounds(row),
            repeats: group.repeats(row),
        };
        self.call(call, number, slices)
    }

    /// Calls a codelet once. `number` picks its random numbers.
    #[inline]
    pub(super) fn call<'a>(
        &self,
        call: Call<'a>,
        number: usize,
        slices: &mut Vec<Slice<'a>>,
    ) -> Result<Ending, Fault> {
        let Call { group, params, bounds, repeats } = call;
        let half = HalfUnit::new(
            self.options.half_overflow.unwrap_or_default(),
            self.options.rounding,
            scramble(self.seed ^ number as u64),
            self.options.instruction_set,
        );
        let mut vertex = Vertex {
            fields: &group.fields,
            bounds,
            slices: std::mem::take(slices),
            repeats,
            half,
            added_cycles: 0,
        };
        let result = group.code.compute(params, &mut vertex);
        *slices = vertex.slices;
        slices.clear();
        result?;
        if self.options.trap && vertex.half.overflowed() {
            return Err(Fault::new("a half-precision result overflowed"));
        }
        if vertex.added_cycles > 0 && group.may_merge() {
            return Err(Fault::new(
                "a vertex that may be merged cannot add cycles; make the vertices `unmerged`",
            ));
        }
        Ok((vertex.added_cycles, vertex.half.overflowed()))
    }

    /// Under the trap option, looks for NaN in what a vertex wrote. `bytes_of` takes a slot of the group.
    #[inline]
    pub(super) fn check_results<'a>(
        &self,
        site: Site<'_>,
        bytes_of: impl Fn(usize) -> &'a [u8],
    ) -> Result<(), Fault> {
        if !self.options.trap {
            return Ok(());
        }
        for (slot, field) in site.group.fields_of(site.row) {
            let field = &site.group.fields[field];
            let bytes = bytes_of(slot);
            let has_nan = match field.dtype {
                _ if !field.access.writes() || bytes.is_empty() => false,
                DType::F32 => bytemuck::cast_slice::<_, f32>(bytes).iter().any(|value| value.is_nan()),
                DType::F16 => bytemuck::cast_slice::<_, f16>(bytes).iter().any(|value| value.is_nan()),
                _ => false,
            };
            if has_nan {
                return Err(Fault::new(format!("a NaN was written to field `{}`", field.name)));
            }
        }
        Ok(())
    }
}

impl Outcome {
    #[inline]
    pub(super) fn note(&mut self, site: Site<'_>, result: Result<Ending, Fault>) {
        let tile = || site.group.table.tiles[site.row];
        match result {
            Ok((cycles, overflowed)) => {
                self.findings.overflowed |= overflowed;
                if cycles > 0 {
                    self.findings.added_cycles.push((tile(), cycles));
                }
            }
            Err(fault) => self.keep_first(Some((site.number, tile(), fault))),
        }
    }

    pub(super) fn merge(mut self, other: Self) -> Self {
        self.findings.added_cycles.extend(other.findings.added_cycles);
        self.findings.overflowed |= other.findings.overflowed;
        self.keep_first(other.fault);
        self
    }

    pub(super) fn finish(self, step: &Label) -> Result<Findings> {
        self.fault.map_or(Ok(self.findings), |(_, tile, fault)| Err(fault.at(step, tile)))
    }

    /// The vertex with the lowest number is reported, so that threads do not decide which.
    fn keep_first(&mut self, other: Option<(usize, u32, Fault)>) {
        self.fault = self.fault.take().into_iter().chain(other).min_by_key(|fault| fault.0);
    }
}
