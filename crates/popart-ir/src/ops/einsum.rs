//! Einsum, as diagonals, sums and matrix products.

use indexmap::IndexMap;

use super::matmul::MatMul;
use super::prelude::*;
use super::{Cut, Elementwise, Slice};

pub(super) const OPERATORS: &[Operator] = &[operator("Einsum", 12, Numbers, import)];

/// What names a dimension. Those under an ellipsis are counted from the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Label {
    Hidden(std::cmp::Reverse<usize>),
    Letter(char),
}

/// A value, and the label of each of its dimensions.
struct Term {
    value: ValueId,
    labels: Vec<Label>,
}

/// `hidden` gives the number of dimensions under the ellipsis, from the number of letters.
fn parse(text: &str, hidden: impl FnOnce(usize) -> usize) -> crate::Result<Vec<Label>> {
    let (before, after) = text.split_once("...").unwrap_or((text, ""));
    ensure!(
        before.chars().chain(after.chars()).all(|letter| letter.is_ascii_alphabetic()),
        format!("term `{text}`"),
        "must be letters and at most one ellipsis"
    );
    let hidden = if text.contains("...") { hidden(before.len() + after.len()) } else { 0 };
    let middle = (0..hidden).rev().map(|from_last| Label::Hidden(std::cmp::Reverse(from_last)));
    Ok(before.chars().map(Label::Letter).chain(middle).chain(after.chars().map(Label::Letter)).collect())
}

fn import(node: &mut Import<'_>) -> Values {
    let inputs = node.all_inputs()?;
    let equation = required("equation", node.string("equation")?)?.replace(' ', "");
    let (left, right) =
        equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    ensure!(
        left.split(',').count() == inputs.len(),
        format!("equation `{equation}`"),
        "does not have a term for each of {} inputs",
        inputs.len()
    );
    let (mut terms, mut sizes) = (Vec::new(), IndexMap::new());
    for (text, value) in left.split(',').zip(inputs) {
        let shape = node.shape(value);
        let labels = parse(text, |letters| shape.len().saturating_sub(letters))?;
        ensure!(
            labels.len() == shape.len(),
            format!("term `{text}`"),
            "does not go with the shape {shape:?}"
        );
        for (label, size) in labels.iter().zip(shape) {
            let (known, uses) = sizes.entry(*label).or_insert((size, 0));
            ensure!(
                size == *known || size == 1 || *known == 1,
                format!("term `{text}`"),
                "has a size of {size} where another has {known}"
            );
            (*known, *uses) = (if size == 1 { *known } else { size }, *uses + 1);
        }
        terms.push(Term { value, labels });
    }
    sizes.sort_keys();
    let is_hidden = |label: &Label| matches!(label, Label::Hidden(_));
    let wanted = match right {
        Some(text) => parse(text, |_| sizes.keys().filter(|label| is_hidden(label)).count())?,
        None => sizes
            .iter()
            .filter(|(label, (_, uses))| is_hidden(label) || *uses == 1)
            .map(|(label, _)| *label)
            .collect(),
    };
    let is_valid = wanted
        .iter()
        .enumerate()
        .all(|(position, label)| sizes.contains_key(label) && !wanted[..position].contains(label));
    ensure!(
        is_valid,
        format!("equation `{equation}`"),
        "has an output label twice, or one that no input has"
    );

    let size_of = |labels: &[Label]| labels.iter().map(|label| sizes[label].0).collect::<Vec<_>>();
    let mut terms =
        terms.into_iter().map(|term| term.distinct(node, &size_of)).collect::<crate::Result<Vec<_>>>()?;
    let mut result = terms.remove(0);
    while !terms.is_empty() {
        // The term that adds the fewest elements goes next, so that no needless outer product is made.
        let growth = |term: &Term| {
            let added: Vec<_> =
                term.labels.iter().copied().filter(|label| !result.labels.contains(label)).collect();
            size_of(&added).into_iter().product::<usize>()
        };
        let next =
            terms.remove((0..terms.len()).min_by_key(|&position| growth(&terms[position])).unwrap_or(0));
        let later: Vec<_> = terms.iter().flat_map(|term| &term.labels).chain(&wanted).copied().collect();
        result = result.times(node, next, &later, &size_of)?;
    }
    let result = result.summed(node, &wanted)?;
    Ok(vec![result.arranged(node, &wanted, &size_of(&wanted))?])
}

impl Term {
    /// This with each label once and at its full size: diagonals are taken, and broadcast dimensions are dropped.
    fn distinct(
        mut self,
        node: &mut Import<'_>,
        size_of: &impl Fn(&[Label]) -> Vec<usize>,
    ) -> crate::Result<Self> {
        let repeat = |labels: &[Label]| {
            (0..labels.len()).find_map(|second| {
                Some((labels[..second].iter().position(|&label| label == labels[second])?, second))
            })
        };
        while let Some((first, second)) = repeat(&self.labels) {
            let shape = node.shape(self.value);
            ensure!(
                shape[first] == shape[second],
                "equation",
                "takes the diagonal of {} by {}",
                shape[first],
                shape[second]
            );
            let others = || (0..shape.len()).filter(|&axis| axis != first && axis != second);
            let square = node.transposed(self.value, &others().chain([first, second]).collect::<Vec<_>>())?;
            let side = shape[first];
            let flat = node.reshaped(
                square,
                &others().map(|axis| shape[axis]).chain([side * side]).collect::<Vec<_>>(),
            )?;
            self.value = node.add(
                Slice {
                    cuts: vec![Cut { axis: shape.len() - 2, range: 0..side * side, step: side as i64 + 1 }],
                },
                &[flat],
            )?;
            self.labels = others().chain([first]).map(|axis| self.labels[axis]).collect();
        }
        let full = self
            .labels
            .iter()
            .zip(node.shape(self.value))
            .filter(|&(label, size)| size_of(&[*label]) == [size]);
        let labels: Vec<_> = full.map(|(label, _)| *label).collect();
        Ok(Self { value: node.reshaped(self.value, &size_of(&labels))?, labels })
    }

    /// This summed over the labels that are not `kept`.
    fn summed(self, node: &mut Import<'_>, kept: &[Label]) -> crate::Result<Self> {
        let axes: Vec<_> =
            (0..self.labels.len()).filter(|&axis| !kept.contains(&self.labels[axis])).collect();
        let value = if axes.is_empty() {
            self.value
        } else {
            node.add(super::Reduce { op: ReduceOp::Sum, axes, keep_dims: false }, &[self.value])?
        };
        Ok(Self { value, labels: self.labels.into_iter().filter(|label| kept.contains(label)).collect() })
    }

    /// The value with its dimensions in the order of `labels`, and then in `shape`.
    fn arranged(&self, node: &mut Import<'_>, labels: &[Label], shape: &[usize]) -> crate::Result<ValueId> {
        let order: Vec<_> =
            labels.iter().filter_map(|label| self.labels.iter().position(|own| own == label)).collect();
        let ordered = node.transposed(self.value, &order)?;
        node.reshaped(ordered, shape)
    }

    /// The product of two terms, summed over the labels that are not needed `later`.
    fn times(
        self,
        node: &mut Import<'_>,
        other: Self,
        later: &[Label],
        size_of: &impl Fn(&[Label]) -> Vec<usize>,
    ) -> crate::Result<Self> {
        let left = self.summed(node, &[later, &other.labels].concat())?;
        let right = other.summed(node, &[later, &left.labels].concat())?;
        let (shared, rows): (Vec<Label>, Vec<Label>) =
            left.labels.iter().partition(|label| right.labels.contains(label));
        let (groups, inner): (Vec<Label>, Vec<Label>) =
            shared.iter().partition(|label| later.contains(label));
        let columns: Vec<_> = right.labels.iter().copied().filter(|label| !shared.contains(label)).collect();
        let mut matrices = |term: &Self, parts: [&[Label]; 3]| {
            term.arranged(node, &parts.concat(), &parts.map(|labels| size_of(labels).iter().product()))
        };
        let operands =
            [matrices(&left, [&groups, &rows, &inner])?, matrices(&right, [&groups, &inner, &columns])?];
        let product = if inner.is_empty() {
            node.add(Elementwise::Mul, &operands)
        } else {
            node.add(MatMul::PLAIN, &operands)
        }?;
        let labels = [groups, rows, columns].concat();
        Ok(Self { value: node.reshaped(product, &size_of(&labels))?, labels })
    }
}
