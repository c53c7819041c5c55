//! The families of measurements, and the error that each may have.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Family {
    Amp,
    Elementwise,
    Exchange,
    Link,
    Host,
    Reduction,
    MatMul,
    Convolution,
    Sparse,
    ModelMatMul,
    ModelConvolution,
    ModelReduction,
    ModelMemory,
    ModelFullestTile,
}

impl Family {
    pub(crate) fn is_hardware(self) -> bool {
        self <= Self::Sparse
    }

    /// Its name, and the median error that it may have, in per cent.
    pub(crate) fn name_and_bound(self) -> (&'static str, Option<f64>) {
        match self {
            Self::Amp => ("AMP unit of one tile", Some(3.0)),
            Self::Elementwise => ("Element-wise, one tile", Some(3.0)),
            Self::Exchange => ("Exchange on a chip", Some(10.0)),
            Self::Link => ("Links", Some(20.0)),
            Self::Host => ("Host transfers", Some(20.0)),
            Self::Reduction => ("Reductions", Some(20.0)),
            Self::MatMul => ("Matmul", Some(15.0)),
            Self::Convolution => ("Convolutions", Some(25.0)),
            Self::Sparse => ("Sparse matmul", Some(20.0)),
            Self::ModelMatMul => ("Matmul and fully-connected cycles", Some(20.0)),
            Self::ModelConvolution => ("Convolution cycles", Some(25.0)),
            Self::ModelReduction => ("Reduction cycles", None),
            Self::ModelMemory => ("Bytes in use on all tiles", Some(25.0)),
            Self::ModelFullestTile => ("Span of the fullest tile", Some(25.0)),
        }
    }

    /// Which of its rows were in view when constants were set.
    pub(crate) fn fitted_to(self) -> &'static str {
        match self {
            Self::Amp | Self::Elementwise | Self::Exchange | Self::Link | Self::Host | Self::Reduction => {
                "all rows"
            }
            _ => "two thirds",
        }
    }
}
