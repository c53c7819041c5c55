//! A device loop that takes one item of some sequences in each trip, and stacks one item on others.
//!
//! Reaching an item by its index runs a vertex on every tile of the sequence, and a longer sequence has more tiles.
//! So a long one is reached through a *window* of a few items, which the loop moves on now and then.

use poplar_sim::{Cx, DType, Function, Graph, Program, Result, Tensor, ensure};

use crate::fill::zeros;
use crate::loops::counted_loop;
use crate::sequence::Sequence;
use crate::{GatherPlan, arg, map_in_place, zero};

/// The items in a window. Moving it takes all of a sequence's tiles, which comes to a few vertices a trip at most.
const WINDOW_LEN: usize = 256;

/// A loop that is being set up.
pub struct Scan {
    trips: usize,
    inputs: Vec<Track>,
    outputs: Vec<Track>,
}

/// One input or output of the loop.
struct Track {
    /// Every item.
    whole: Tensor,
    /// What a trip reaches: every item, or a window.
    near: Sequence,
    /// If that is a window, the items as a sequence of windows. The last is padded.
    windows: Option<Sequence>,
}

/// What the body of a [`Scan`] is handed.
pub struct Trip<'a> {
    scan: &'a Scan,
    index: Tensor,
    index_in_window: Tensor,
}

impl Track {
    /// A track of zeros that is reached through a window, if that takes far fewer tiles.
    fn windowed(cx: &mut Cx<'_>, dtype: DType, shape: &[usize]) -> Result<Option<Self>> {
        let Some((&len, item)) = shape.split_first().filter(|(len, _)| **len > WINDOW_LEN) else {
            return Ok(None);
        };
        let window = [&[WINDOW_LEN], item].concat();
        if shape.contains(&0) || 2 * tiles_for(cx, dtype, &window)? > tiles_for(cx, dtype, shape)? {
            return Ok(None);
        }
        let count = len.div_ceil(WINDOW_LEN);
        let windows = Sequence::zeros(cx, dtype, &[&[count], &window[..]].concat())?;
        let padded = windows.all().reshape(&[&[count * WINDOW_LEN], item].concat())?;
        let near = Sequence::zeros(cx, dtype, &window)?;
        Ok(Some(Self { whole: padded.slice(0, 0..len)?, near, windows: Some(windows) }))
    }

    fn direct(sequence: Sequence) -> Self {
        Self { whole: sequence.all().clone(), near: sequence, windows: None }
    }
}

fn tiles_for(graph: &Graph, dtype: DType, shape: &[usize]) -> Result<usize> {
    GatherPlan::new(graph, dtype, shape, 0, 1).map(|plan| plan.tiles_used())
}

impl Scan {
    /// A loop of so many trips.
    pub fn new(trips: usize) -> Self {
        Self { trips, inputs: Vec::new(), outputs: Vec::new() }
    }

    /// Adds a tensor whose first dimension the loop steps through.
    pub fn add_input(&mut self, cx: &mut Cx<'_>, values: &Tensor) -> Result<()> {
        self.check_length(values.shape())?;
        self.inputs.push(match Track::windowed(cx, values.dtype(), values.shape())? {
            Some(track) => {
                cx.push(Program::copy(values, &track.whole));
                track
            }
            None => Track::direct(Sequence::of(cx, values)?),
        });
        Ok(())
    }

    /// Adds a result that gains one item of its first dimension in each trip.
    pub fn add_output(&mut self, cx: &mut Cx<'_>, dtype: DType, shape: &[usize]) -> Result<()> {
        self.check_length(shape)?;
        self.outputs.push(match Track::windowed(cx, dtype, shape)? {
            Some(track) => track,
            None => Track::direct(Sequence::zeros(cx, dtype, shape)?),
        });
        Ok(())
    }

    fn check_length(&self, shape: &[usize]) -> Result<()> {
        let is_long_enough = shape.first().is_some_and(|&len| len >= self.trips);
        ensure!(is_long_enough, "scan", "the shape {shape:?} has no item for each of {} trips", self.trips);
        Ok(())
    }

    /// Appends the loop, which repeats what `body` adds, and gives its outputs.
    pub fn run(
        self,
        cx: &mut Cx<'_>,
        body: impl FnOnce(&mut Cx<'_>, &Trip<'_>) -> Result<()>,
    ) -> Result<Vec<Tensor>> {
        let has_windows = self.inputs.iter().chain(&self.outputs).any(|track| track.windows.is_some());
        match self.trips {
            0 => {}
            _ if has_windows => self.run_by_windows(cx, body)?,
            trips => counted_loop(cx, trips, |cx, index| {
                body(cx, &Trip { scan: &self, index: index.clone(), index_in_window: index.clone() })
            })?,
        }
        Ok(self.outputs.into_iter().map(|track| track.whole).collect())
    }

    fn run_by_windows(
        &self,
        cx: &mut Cx<'_>,
        body: impl FnOnce(&mut Cx<'_>, &Trip<'_>) -> Result<()>,
    ) -> Result<()> {
        // The two indices share a variable, so that one vertex counts both.
        let indices = zeros(cx, DType::U32, &[2], "counter")?;
        let trip = Trip { scan: self, index: indices.index(0)?, index_in_window: indices.index(1)? };
        let window = zeros(cx, DType::U32, &[], "window counter")?;

        let open = function(cx, |cx| {
            for track in &self.inputs {
                let Some(windows) = &track.windows else { continue };
                let items = windows.read(cx, &window)?;
                cx.push(Program::copy(&items, track.near.all()));
            }
            zero(cx, &trip.index_in_window)
        })?;
        let each_trip = function(cx, |cx| {
            body(cx, &trip)?;
            map_in_place(cx, &(arg(0) + 1), &[&indices])
        })?;
        let close = function(cx, |cx| {
            for track in &self.outputs {
                let Some(windows) = &track.windows else { continue };
                windows.write(cx, &window, track.near.all())?;
            }
            map_in_place(cx, &(arg(0) + 1), &[&window])
        })?;

        let through_window = |trips: usize| {
            let trips = Program::repeat(trips as u64, Program::call(&each_trip));
            Program::sequence([Program::call(&open), trips, Program::call(&close)])
        };
        cx.push(Program::repeat((self.trips / WINDOW_LEN) as u64, through_window(WINDOW_LEN)));
        let rest = self.trips % WINDOW_LEN;
        if rest > 0 {
            cx.push(through_window(rest));
        }
        Ok(())
    }
}

/// What `build` adds, for several places to call.
fn function(graph: &Graph, build: impl FnOnce(&mut Cx<'_>) -> Result<()>) -> Result<Function> {
    let mut program = Program::new();
    build(&mut Cx::new(graph, &mut program))?;
    Ok(Function::new(program))
}

impl Trip<'_> {
    /// The number of the trip, as a u32 on the device.
    pub fn index(&self) -> &Tensor {
        &self.index
    }

    /// This trip's item of each input.
    pub fn read(&self, cx: &mut Cx<'_>) -> Result<Vec<Tensor>> {
        self.scan.inputs.iter().map(|track| track.near.read(cx, self.index_in(track))).collect()
    }

    /// Sets this trip's item of each output.
    pub fn write(&self, cx: &mut Cx<'_>, items: &[Tensor]) -> Result<()> {
        let mut pairs = self.scan.outputs.iter().zip(items);
        pairs.try_for_each(|(track, item)| track.near.write(cx, self.index_in(track), item))
    }

    fn index_in(&self, track: &Track) -> &Tensor {
        if track.windows.is_some() { &self.index_in_window } else { &self.index }
    }
}
