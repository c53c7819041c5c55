//! How the axes of an operation's operands relate, and so how it can be computed in parts.

use std::fmt;

use super::Type;

/// How parts share an axis. It is made of equal `runs`, and each part has its stretch of every run. Examples that
/// have been flattened with an earlier axis have a run for each position on that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Split {
    pub axis: usize,
    pub runs: usize,
}

/// How a value follows from what the parts have of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Spread {
    /// Each has all of it.
    Whole,
    Split(Split),
    /// It is their sum.
    Partial,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operand {
    Input(usize),
    Output(usize),
}

/// Asks how an operation is computed by so many `parts`, if one operand is split.
pub(crate) struct Request<'a> {
    pub inputs: Vec<&'a Type>,
    pub outputs: Vec<&'a Type>,
    pub operand: Operand,
    pub split: Split,
    pub parts: usize,
}

/// What each part takes, and gives.
#[derive(Clone, Debug)]
pub(crate) struct Division {
    /// Nothing stands for the whole input.
    pub inputs: Vec<Option<Split>>,
    pub outputs: Vec<Spread>,
    /// Whether the result is the mean of the partial ones, and not their sum.
    pub is_mean: bool,
}

/// In which inputs an operation is linear.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Linearity {
    None,
    /// In all of them together, as a sum is.
    InAll,
    /// In any one of these, while the others stay the same, as a product is.
    InEach(&'static [usize]),
}

/// The axes along which an operation can be computed in parts.
#[derive(Default)]
pub(crate) struct Axes {
    links: Vec<Link>,
    is_mean: bool,
}

/// One axis, and where each operand has it. If no output has it, it is summed over.
struct Link {
    inputs: Vec<Option<usize>>,
    outputs: Vec<Option<usize>>,
}

impl Split {
    pub(crate) fn along(axis: usize) -> Self {
        Self { axis, runs: 1 }
    }

    /// Whether a value of this shape can be split so.
    pub(crate) fn fits(self, shape: &[usize], parts: usize) -> bool {
        shape
            .get(self.axis)
            .is_some_and(|&size| size > 0 && size.is_multiple_of(self.runs.saturating_mul(parts)))
    }

    /// The type of one part.
    pub(crate) fn of(self, whole: &Type, parts: usize) -> Type {
        let mut part = whole.clone();
        part.shape[self.axis] /= parts;
        part
    }

    /// The same elements of a value of the shape `from`, when it has the shape `to`.
    pub(crate) fn reshaped(self, from: &[usize], to: &[usize], parts: usize) -> Option<Self> {
        let all_runs = from[..self.axis].iter().product::<usize>() * self.runs;
        let at = |axis: usize| {
            let outer = to[..axis].iter().product();
            let split = Self { axis, runs: all_runs.checked_div(outer)? };
            (split.runs * outer == all_runs && split.runs > 0 && split.fits(to, parts)).then_some(split)
        };
        // Only a model that is written for one example leaves a choice, and that keeps a dimension of size 1 for it.
        (0..to.len()).filter_map(at).min_by_key(|split| (to[split.axis], split.runs) != (1, 1))
    }
}

impl Spread {
    pub(crate) fn split(self) -> Option<Split> {
        if let Self::Split(split) = self { Some(split) } else { None }
    }
}

impl Request<'_> {
    /// The length of one run of the operand that is split.
    pub(crate) fn run_len(&self) -> usize {
        let ty = match self.operand {
            Operand::Input(position) => self.inputs[position],
            Operand::Output(position) => self.outputs[position],
        };
        ty.shape[self.split.axis] / self.split.runs
    }

    /// The split of the same axis into runs of the same length, where it has this `size`.
    pub(crate) fn split_of(&self, size: usize) -> Option<Split> {
        size.is_multiple_of(self.run_len()).then(|| Split { runs: size / self.run_len(), ..self.split })
    }
}

impl Division {
    /// For a view of one input.
    pub(crate) fn of_view(input: Split, output: Split) -> Self {
        Self { inputs: vec![Some(input)], outputs: vec![Spread::Split(output)], is_mean: false }
    }
}

impl Axes {
    /// Takes letters for the leading axes of each operand, as in `"nc, oc -> no"`. An axis with `_`, or with no letter,
    /// must be seen whole.
    pub(crate) fn parse(text: &str) -> Self {
        let (inputs, outputs) = text.split_once("->").expect("an arrow parts the inputs from the outputs");
        let mut letters: Vec<_> = text.chars().filter(char::is_ascii_alphabetic).collect();
        letters.sort_unstable();
        letters.dedup();
        let positions =
            |operands: &str, letter| Vec::from_iter(operands.split(',').map(|each| each.trim().find(letter)));
        letters.into_iter().fold(Self::default(), |axes, letter| {
            axes.link(positions(inputs, letter), positions(outputs, letter))
        })
    }

    /// Inputs that are broadcast, by NumPy's rules, against an output. Its last `own` axes are not part of that.
    pub(crate) fn broadcast(inputs: &[&Type], output: &Type, own: usize) -> Self {
        let rank = output.shape.len();
        (0..rank - own).fold(Self::default(), |axes, axis| {
            let of_input = |input: &&Type| {
                (axis + input.shape.len())
                    .checked_sub(rank)
                    .filter(|&at| input.shape[at] == output.shape[axis])
            };
            axes.link(inputs.iter().map(of_input), [Some(axis)])
        })
    }

    /// Operands that all have each of these axes, at the same position.
    pub(crate) fn alike(inputs: usize, outputs: usize, axes: impl IntoIterator<Item = usize>) -> Self {
        let link = |all: Self, axis| all.link(vec![Some(axis); inputs], vec![Some(axis); outputs]);
        axes.into_iter().fold(Self::default(), link)
    }

    /// The axes of a first input, each with its position in the one output.
    pub(crate) fn moving(pairs: impl IntoIterator<Item = (usize, usize)>) -> Self {
        pairs.into_iter().fold(Self::default(), |axes, (from, to)| axes.link([Some(from)], [Some(to)]))
    }

    /// One input and so many `outputs`, which have all axes in common but `own`.
    pub(crate) fn all_but(own: usize, input: &Type, outputs: usize) -> Self {
        Self::alike(1, outputs, (0..input.shape.len()).filter(|&axis| axis != own))
    }

    /// Adds an axis, by its position in each input and each output. Operands at the end may be left out.
    pub(crate) fn link(
        mut self,
        inputs: impl IntoIterator<Item = Option<usize>>,
        outputs: impl IntoIterator<Item = Option<usize>>,
    ) -> Self {
        self.links
            .push(Link { inputs: inputs.into_iter().collect(), outputs: outputs.into_iter().collect() });
        self
    }

    /// Says whether the axes that no output has are averaged over.
    pub(crate) fn averaged(self, is_mean: bool) -> Self {
        Self { is_mean, ..self }
    }

    pub(crate) fn divide(&self, request: &Request<'_>) -> Option<Division> {
        let has_it = |link: &&Link| {
            let axis = match request.operand {
                Operand::Input(position) => link.inputs.get(position),
                Operand::Output(position) => link.outputs.get(position),
            };
            axis == Some(&Some(request.split.axis))
        };
        let link = self.links.iter().find(has_it)?;
        let split = |axes: &[Option<usize>], position: usize| {
            Some(Split { axis: (*axes.get(position)?)?, ..request.split })
        };
        let is_summed = link.outputs.iter().all(Option::is_none);
        let unsplit = if is_summed { Spread::Partial } else { Spread::Whole };
        let output = |position| split(&link.outputs, position).map_or(unsplit, Spread::Split);
        Some(Division {
            inputs: (0..request.inputs.len()).map(|position| split(&link.inputs, position)).collect(),
            outputs: (0..request.outputs.len()).map(output).collect(),
            is_mean: is_summed && self.is_mean,
        })
    }
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "split along {}", self.axis)?;
        if self.runs > 1 { write!(f, " in {} runs", self.runs) } else { Ok(()) }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole => f.write_str("whole"),
            Self::Split(split) => split.fmt(f),
            Self::Partial => f.write_str("summed"),
        }
    }
}
