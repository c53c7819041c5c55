//! Why a model could not be loaded, prepared or run.

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be loaded, prepared or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file, node, input or option cannot be used.
    #[error("{place}: {problem}")]
    #[non_exhaustive]
    Invalid {
        /// What is at fault.
        place: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A model's or checkpoint's file cannot be read or written.
    #[error("{place}: {problem}")]
    #[non_exhaustive]
    Io {
        /// The file.
        place: String,
        /// What the system says.
        problem: std::io::Error,
    },
    /// The model uses operators that are not implemented.
    #[error("the model uses unsupported operators: {}{}", .operators.join(", "), never_supported(.operators))]
    #[non_exhaustive]
    Unsupported {
        /// All of them, in order of first use.
        operators: Vec<String>,
    },
    /// An input's shape is not fixed by the model, the options or any array.
    #[error("input `{input}`: its shape {declared} is not fully known")]
    #[non_exhaustive]
    UnboundShape {
        /// The input's name.
        input: String,
        /// Its shape, as the model declares it.
        declared: String,
        /// Those of its dimensions that have no size.
        unbound: Vec<crate::Dim>,
    },
    /// A shape depends on the values of an input, which were not given.
    #[error("{place}: its values decide a shape, so they must be given to compile")]
    #[non_exhaustive]
    NeedsValues {
        /// The input, after the node that needs it.
        place: String,
    },
    /// Training has made a weight NaN or infinite, so it is not worth saving.
    #[error("`{weight}` is not finite after step {step}, so nothing is saved")]
    #[non_exhaustive]
    Diverged {
        /// The first such weight.
        weight: String,
        /// The steps so far.
        step: u64,
    },
    /// The program does not fit the device, or went wrong on it.
    #[error(transparent)]
    Device(poplar_sim::Error),
}

/// Says so, if there is no use in waiting for some of these operators.
fn never_supported(operators: &[String]) -> &'static str {
    const MARKS: [&str; 5] = ["String", "RegexFullMatch", "TfIdfVectorizer", "ImageDecoder", "ai.onnx.ml"];
    let has_no_place = operators.iter().any(|operator| MARKS.iter().any(|mark| operator.contains(mark)));
    if has_no_place {
        ". Strings, image decoding and ai.onnx.ml have no place on an IPU, so run them on the host"
    } else {
        ""
    }
}

impl Error {
    pub(crate) fn invalid(place: impl ToString, problem: impl ToString) -> Self {
        Self::Invalid { place: place.to_string(), problem: problem.to_string() }
    }

    pub(crate) fn io(place: impl ToString, problem: std::io::Error) -> Self {
        Self::Io { place: place.to_string(), problem }
    }

    /// Says where an error that only knew its own call happened.
    pub(crate) fn within(self, outer: impl std::fmt::Display) -> Self {
        match self {
            Self::Invalid { place, problem } => Self::invalid(outer, format!("{place}: {problem}")),
            Self::NeedsValues { place } => Self::NeedsValues { place: format!("{outer}: {place}") },
            other => other,
        }
    }
}

impl From<poplar_sim::Error> for Error {
    fn from(error: poplar_sim::Error) -> Self {
        match error {
            poplar_sim::Error::Invalid { place, problem, .. } => Self::Invalid { place, problem },
            other => Self::Device(other),
        }
    }
}

/// An error that says `name` is not among `known`, and which one is nearest.
pub(crate) fn unknown<'a>(kind: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
    let nearest = known.into_iter().min_by_key(|known| strsim::levenshtein(known, name));
    let hint =
        nearest.map_or_else(|| "there are none".into(), |nearest| format!("the nearest is `{nearest}`"));
    Error::invalid(format!("{kind} `{name}`"), format!("does not exist; {hint}"))
}
