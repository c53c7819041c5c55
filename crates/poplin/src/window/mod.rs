//! How a window slides along one dimension. Convolution and pooling share it.

mod reach;

use poplar_sim::{Result, ensure};
pub use reach::Reach;

/// No size may reach this, so that a vertex can count in 32 bits.
const LIMIT: usize = 1 << 30;

/// A window along one dimension. At output `y`, its tap `k` is on input `y × stride + k × dilation - low padding`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    pub(crate) size: usize,
    pub(crate) stride: usize,
    pub(crate) dilation: usize,
    pub(crate) padding: [i64; 2],
}

impl Window {
    /// `size` neighbouring taps, which move on by one and see no padding.
    pub fn new(size: usize) -> Self {
        Self { size, stride: 1, dilation: 1, padding: [0, 0] }
    }

    /// How far it moves from one output to the next.
    pub fn stride(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    /// How far its taps are apart.
    pub fn dilation(self, dilation: usize) -> Self {
        Self { dilation, ..self }
    }

    /// How many positions come before and after the input. Negative amounts cut it.
    pub fn padding(self, low: i64, high: i64) -> Self {
        Self { padding: [low, high], ..self }
    }

    /// The number of places that it has on `inputs` positions. It is an error if it is longer than they and the padding.
    pub fn outputs(&self, inputs: usize) -> Result<usize> {
        let settings = [self.size, self.stride, self.dilation, self.size.saturating_mul(self.dilation)];
        let in_range = settings.iter().all(|setting| (1..LIMIT).contains(setting))
            && self.padding.iter().all(|amount| amount.unsigned_abs() < LIMIT as u64 / 2);
        ensure!(
            in_range && inputs < LIMIT,
            "window",
            "{self:?} on {inputs} positions has a setting that is 0 or too large"
        );
        let spare = inputs as i64 + self.padding[0] + self.padding[1] - self.span(self.size) as i64;
        ensure!(
            spare >= 0 || inputs == 0,
            "window",
            "spans {} positions, but there are {inputs} and padding of {:?}",
            self.span(self.size),
            self.padding
        );
        Ok(if spare < 0 { 0 } else { spare as usize / self.stride + 1 })
    }

    fn span(&self, taps: usize) -> usize {
        (taps - 1) * self.dilation + 1
    }
}
