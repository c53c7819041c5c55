//! What a codelet sees while it runs.

use bytemuck::Pod;

use crate::view::Repeats;
use crate::{DType, Element, Fault, Field, HalfUnit, InstructionSet};

pub(crate) enum Slice<'a> {
    Read(&'a [u8]),
    Write(&'a mut [u8]),
    Taken,
}

/// One running vertex: its operands, all in its own tile's memory.
///
/// Ask for a field with its element type, or with `u8` to see its bytes.
pub struct Vertex<'a> {
    pub(crate) fields: &'a [Field],
    /// Where each field's slices begin, and where the last ends. The first entry stands for `slices[0]`.
    pub(crate) bounds: &'a [u32],
    pub(crate) slices: Vec<Slice<'a>>,
    pub(crate) repeats: &'a [Option<Repeats>],
    pub(crate) half: HalfUnit,
    pub(crate) added_cycles: u64,
}

impl std::fmt::Debug for Vertex<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Vertex").field("fields", &self.fields).finish_non_exhaustive()
    }
}

impl<'a> Vertex<'a> {
    /// An input field.
    #[inline]
    pub fn input<T: Element + Pod>(&self, field: usize) -> Result<&'a [T], Fault> {
        self.input_at(field, 0)
    }

    /// An output or in-out field. Each can be taken once.
    #[inline]
    pub fn output<T: Element + Pod>(&mut self, field: usize) -> Result<&'a mut [T], Fault> {
        self.output_at(field, 0)
    }

    /// The number of slices in a list field.
    #[inline]
    pub fn slices(&self, field: usize) -> usize {
        self.bounds.get(field + 1).map_or(0, |end| (end - self.bounds[field]) as usize)
    }

    /// One slice of an input list.
    #[inline]
    pub fn input_at<T: Element + Pod>(&self, field: usize, slice: usize) -> Result<&'a [T], Fault> {
        match self.slices[self.find(field, slice, T::DTYPE)?] {
            Slice::Read([]) => Ok(&[]),
            Slice::Read(bytes) => Ok(bytemuck::cast_slice(bytes)),
            _ => Err(Fault::new(format!("field `{}` is not an input", self.fields[field].name))),
        }
    }

    /// One slice of an output or in-out list. Each can be taken once.
    #[inline]
    pub fn output_at<T: Element + Pod>(&mut self, field: usize, slice: usize) -> Result<&'a mut [T], Fault> {
        let position = self.find(field, slice, T::DTYPE)?;
        match std::mem::replace(&mut self.slices[position], Slice::Taken) {
            Slice::Write([]) => Ok(&mut []),
            Slice::Write(bytes) => Ok(bytemuck::cast_slice_mut(bytes)),
            _ => {
                Err(Fault::new(format!("field `{}` is not an output, or was taken", self.fields[field].name)))
            }
        }
    }

    /// How an [element-wise](crate::Vertices::elementwise) vertex repeats a field, if it is broadcast.
    #[inline]
    pub fn repeats(&self, field: usize) -> Option<&'a Repeats> {
        self.repeats.get(field)?.as_ref()
    }

    /// The host's instructions, for which a loop can be [vectorised](InstructionSet::vectorize).
    #[inline]
    pub fn instructions(&self) -> InstructionSet {
        self.half.instructions
    }

    /// The converter through which half-precision results must be rounded.
    #[inline]
    pub fn half(&mut self) -> &mut HalfUnit {
        &mut self.half
    }

    /// Adds cycles that depend on data to this run's estimate.
    pub fn add_cycles(&mut self, cycles: u64) {
        self.added_cycles = self.added_cycles.saturating_add(cycles);
    }

    #[inline]
    fn find(&self, field: usize, slice: usize, dtype: DType) -> Result<usize, Fault> {
        if slice < self.slices(field) && (dtype == self.fields[field].dtype || dtype == DType::U8) {
            return Ok((self.bounds[field] - self.bounds[0]) as usize + slice);
        }
        Err(self.no_such_slice(field, slice, dtype))
    }

    #[cold]
    fn no_such_slice(&self, field: usize, slice: usize, dtype: DType) -> Fault {
        Fault::new(match self.fields.get(field) {
            None => format!("the codelet has no field {field}"),
            Some(found) if slice >= self.slices(field) => {
                format!("field `{}` has no slice {slice}", found.name)
            }
            Some(found) => format!("field `{}` holds {}, not {dtype}", found.name, found.dtype),
        })
    }
}
