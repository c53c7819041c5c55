//! Fourier transforms, and the windows and filters that go with them.

mod fft;
pub(super) mod filters;
pub(super) mod transforms;
