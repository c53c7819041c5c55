//! Patterns that users write.

use std::fmt;
use std::sync::Arc;

use popops::Expr;

use super::template::{Match, Template};
use super::{Miss, Rewrite};
use crate::ir::{Ir, NodeId, Op, Type};
use crate::ops::{Fused, Own, OwnOperator};

type Replace = dyn Fn(&Found<'_>) -> Option<Replacement> + Send + Sync;

/// A rewrite of one's own, for [`Patterns::with_own`](crate::Patterns::with_own). It runs before gradients are added, so
/// those follow from what it puts in.
///
/// ```
/// use popart_ir::popops::arg;
/// use popart_ir::{OwnPattern, Patterns, Replacement, Template};
///
/// let x = &Template::any("x");
/// let nodes = Template::op("Mul", [x, &Template::op("Sigmoid", [x])]);
/// let swish = OwnPattern::new("Swish", nodes, |_| Some(Replacement::expr(arg(0) * arg(0).sigmoid(), &["x"])));
/// let patterns = Patterns::default().with_own(swish)?;
/// # Ok::<(), popart_ir::Error>(())
/// ```
#[derive(Clone)]
pub struct OwnPattern {
    pub(super) name: &'static str,
    template: Template,
    replace: Arc<Replace>,
}

/// The values that a template has named, where it matches.
pub struct Found<'a> {
    ir: &'a Ir,
    matched: &'a Match,
}

/// The one node that takes the place of those that matched.
pub struct Replacement {
    work: Work,
    inputs: Vec<&'static str>,
}

enum Work {
    Expr(Expr),
    Operator(Arc<dyn OwnOperator>),
}

impl OwnPattern {
    /// Wherever `template` matches, `replace` says what is to be there instead, or `None` to leave it.
    pub fn new(
        name: &'static str,
        template: Template,
        replace: impl Fn(&Found<'_>) -> Option<Replacement> + Send + Sync + 'static,
    ) -> Self {
        Self { name, template, replace: Arc::new(replace) }
    }

    pub(super) fn rewrite(&self, ir: &Ir, node: NodeId) -> Result<Rewrite, Miss> {
        let matched = self.template.find(ir, node)?;
        // What it has put in is never matched again, or there would be no end.
        if matched.nodes.is_empty() || ir[node].op.kind() == self.name {
            return Err(Miss::NoMatch);
        }
        matched.require_self_contained(ir)?;
        let Replacement { work, inputs } =
            (self.replace)(&Found { ir, matched: &matched }).ok_or(Miss::NoMatch)?;
        let value = |name: &str| {
            let inside = ir[node].outputs();
            let found = matched.get(name).filter(|value| !inside.contains(value));
            found.ok_or_else(|| Miss::Declined(format!("the template names no operand `{name}`")))
        };
        let inputs = inputs.into_iter().map(value).collect::<Result<Vec<_>, _>>()?;
        let (op, keeps_precision): (Arc<dyn Op>, _) = match work {
            Work::Expr(expr) => (Arc::new(Fused::named(self.name, expr)), false),
            Work::Operator(operator) => {
                let keeps_precision = !operator.takes_half();
                (Arc::new(Own { kind: self.name, operator }), keeps_precision)
            }
        };
        let types = op.infer(&Vec::from_iter(inputs.iter().map(|&input| &ir[input].ty)));
        let types = types.map_err(|error| Miss::Declined(error.to_string()))?;
        if !types.iter().eq(ir.output_types(node)) {
            return Err(Miss::Declined(format!(
                "its replacement gives {}, not {}",
                types[0],
                ir.output_types(node)[0]
            )));
        }
        Ok(Rewrite::Own { op, inputs, absorbed: matched.nodes, keeps_precision })
    }
}

impl Found<'_> {
    /// The type of a named value, unless the form that matched lacks the name.
    pub fn ty(&self, name: &str) -> Option<&Type> {
        Some(&self.ir[self.matched.get(name)?].ty)
    }

    /// Its number, if it is a constant of one element.
    pub fn number(&self, name: &str) -> Option<f64> {
        self.ir.number(self.matched.get(name)?)
    }

    /// The operation that computes it, with its settings, as `popsim ir` prints it.
    pub fn operation(&self, name: &str) -> Option<String> {
        Some(format!("{:?}", self.ir[self.ir.producer(self.matched.get(name)?)?].op))
    }
}

impl Replacement {
    /// An element-wise expression, whose arguments are the values with these names.
    pub fn expr(expr: Expr, arguments: &[&'static str]) -> Self {
        Self { work: Work::Expr(expr), inputs: arguments.to_vec() }
    }

    /// An operator of one's own, whose inputs are the values with these names. It need not be registered.
    pub fn operator(operator: impl OwnOperator, inputs: &[&'static str]) -> Self {
        Self { work: Work::Operator(Arc::new(operator)), inputs: inputs.to_vec() }
    }
}

impl PartialEq for OwnPattern {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && Arc::ptr_eq(&self.replace, &other.replace)
    }
}

impl Eq for OwnPattern {}

impl fmt::Debug for OwnPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OwnPattern").field("name", &self.name).finish_non_exhaustive()
    }
}

impl fmt::Debug for Found<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Found").finish_non_exhaustive()
    }
}

impl fmt::Debug for Replacement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replacement").field("inputs", &self.inputs).finish_non_exhaustive()
    }
}
