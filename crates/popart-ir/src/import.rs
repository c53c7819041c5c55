//! Turns a model's nodes into IR, for given input shapes. Each operator's own file reads its nodes through [`Import`].

use std::sync::Arc;

use indexmap::IndexMap;
use poplar_sim::{DType, Data, ensure};
use rustc_hash::FxBuildHasher;

use crate::array::integers;
use crate::error::unknown;
use crate::ir::{Ir, Origin, Provenance, Type, ValueId};
use crate::onnx::proto::{AttributeProto, NodeProto, attribute_kind as kind};
use crate::onnx::tensor;
use crate::ops::{Identity, Op, Operator, Reshape};
use crate::passes::evaluate;
use crate::{Array, ElementType, Error, Model, Result, VirtualGraphMode};

/// No tensor has more dimensions than this, so no list of sizes or axes is longer.
const MAX_RANK: usize = 64;

/// The value of each tensor of the model.
#[derive(Default)]
pub(crate) struct Names(IndexMap<String, ValueId, FxBuildHasher>);

impl Names {
    /// `kind` says what the tensor was wanted as, for the error.
    pub(crate) fn get(&self, kind: &str, name: &str) -> Result<ValueId> {
        self.0.get(name).copied().ok_or_else(|| unknown(kind, name, self.0.keys().map(String::as_str)))
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub(crate) fn insert(&mut self, name: &str, value: ValueId) {
        self.0.insert(name.into(), value);
    }
}

/// Gives IR that has no outputs yet. `shapes` has the shape of each of the model's inputs, `given` is consulted if an
/// input's value decides a shape, and `weights` names the initializers that are not constant.
pub(crate) fn import(
    model: &Model,
    shapes: &[Vec<usize>],
    given: &[(&str, Array)],
    weights: &[&str],
    mode: VirtualGraphMode,
) -> Result<(Ir, Names)> {
    let (mut ir, mut names, mut ipu) = (Ir::default(), Names::default(), 0);
    for (input, shape) in model.inputs().iter().zip(shapes) {
        let ty =
            Type::new(input.element_type.map_or(DType::F32, |declared| on_device(&mut ir, declared)), shape);
        names.insert(&input.name, ir.add_value(&input.name, ty, Origin::Input));
    }
    for (name, array) in &model.0.initializers {
        let values = array.to_device(on_device(&mut ir, array.element_type()))?;
        let (ty, origin) = (
            Type::new(values.dtype(), values.shape()),
            if weights.contains(&&**name) { Origin::Weight } else { Origin::Constant },
        );
        names.insert(name, ir.add_value(name, ty, origin(values)));
    }
    for &(position, operator) in &model.0.nodes {
        let proto = &model.0.graph.node[position];
        let inputs: Vec<_> =
            proto.input.iter().map(|name| names.0.get(name).copied().filter(|_| !name.is_empty())).collect();
        ipu = inputs
            .iter()
            .flatten()
            .find_map(|&input| ir.producer(input))
            .map_or(ipu, |producer| ir[producer].provenance.ipu);
        let provenance = Provenance { name: proto.label(), ipu, ..Provenance::default() };
        let unread = proto.attribute.iter().filter(|attribute| !attribute.name.starts_with("__")).collect();
        let mut node =
            Import { ir: &mut ir, model, proto, given, provenance, inputs, inputs_read: 0, unread };
        let results = node.read(operator, mode).map_err(|error| error.within(proto.place()))?;
        ipu = node.provenance.ipu;
        for (name, value) in proto.output.iter().zip(results).filter(|(name, _)| !name.is_empty()) {
            names.insert(name, value);
            ir[value].name.clone_from(name);
        }
    }
    Ok((ir, names))
}

fn on_device(ir: &mut Ir, element_type: ElementType) -> DType {
    ir.uses_f64 |= element_type == ElementType::F64;
    element_type.on_device()
}

/// One ONNX node while it is imported. Any attribute or input that its operator does not ask for is an error.
pub(crate) struct Import<'a> {
    pub ir: &'a mut Ir,
    model: &'a Model,
    proto: &'a NodeProto,
    given: &'a [(&'a str, Array)],
    inputs: Vec<Option<ValueId>>,
    inputs_read: usize,
    unread: Vec<&'a AttributeProto>,
    provenance: Provenance,
}

impl<'a> Import<'a> {
    /// Imports the node. Each result is a new value, so that it can have a name and a gradient of its own.
    fn read(&mut self, operator: &Operator, mode: VirtualGraphMode) -> Result<Vec<ValueId>> {
        self.read_annotations(mode)?;
        let first_new = self.ir.next_value();
        let results = (operator.import)(self)?;
        self.finish(results.len())?;
        results
            .into_iter()
            .map(|result| if result < first_new { self.add(Identity, &[result]) } else { Ok(result) })
            .collect()
    }

    /// Takes in those of PopART's annotations that have an effect here.
    fn read_annotations(&mut self, mode: VirtualGraphMode) -> Result<()> {
        if let Some(ipu) = self.int("__ipu_number")?.filter(|_| mode == VirtualGraphMode::Manual) {
            self.provenance.ipu = ipu
                .try_into()
                .map_err(|_| Error::invalid("attribute `__ipu_number`", format!("is {ipu}")))?;
        }
        let excluded = self
            .attribute("__exclude_patterns", kind::STRINGS, "a list of strings")?
            .into_iter()
            .flat_map(|list| &list.strings);
        self.provenance.excluded_patterns =
            excluded.map(|name| String::from_utf8_lossy(name).into()).collect();
        self.provenance.memory_proportion = self.float("__available_memory")?;
        self.provenance.partials =
            match self.string("__partials_type")?.map(|name| name.to_lowercase()).as_deref() {
                None => None,
                Some("float") => Some(DType::F32),
                Some("half") => Some(DType::F16),
                Some(other) => {
                    return Err(Error::invalid(
                        "attribute `__partials_type`",
                        format!("is `{other}`, not float or half"),
                    ));
                }
            };
        Ok(())
    }

    pub(crate) fn has_output(&self, position: usize) -> bool {
        self.proto.output.get(position).is_some_and(|name| !name.is_empty())
    }

    pub(crate) fn opset(&self) -> i64 {
        self.model.0.opset
    }

    pub(crate) fn input(&mut self, position: usize) -> Result<ValueId> {
        self.optional_input(position).ok_or_else(|| Error::invalid(format!("input {position}"), "is missing"))
    }

    pub(crate) fn optional_input(&mut self, position: usize) -> Option<ValueId> {
        self.inputs_read = self.inputs_read.max(position + 1);
        self.inputs.get(position).copied().flatten()
    }

    /// One or more inputs.
    pub(crate) fn all_inputs(&mut self) -> Result<Vec<ValueId>> {
        (0..self.inputs.len().max(1)).map(|position| self.input(position)).collect()
    }

    pub(crate) fn shape(&self, value: ValueId) -> Vec<usize> {
        self.ir[value].ty.shape.clone()
    }

    pub(crate) fn int(&mut self, name: &str) -> Result<Option<i64>> {
        Ok(self.attribute(name, kind::INT, "an integer")?.map(AttributeProto::i))
    }

    pub(crate) fn flag(&mut self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name)?.map_or(default, |value| value != 0))
    }

    pub(crate) fn ints(&mut self, name: &str) -> Result<Option<Vec<i64>>> {
        Ok(self.attribute(name, kind::INTS, "a list of integers")?.map(|attribute| attribute.ints.clone()))
    }

    pub(crate) fn float(&mut self, name: &str) -> Result<Option<f32>> {
        Ok(self.attribute(name, kind::FLOAT, "a float")?.map(AttributeProto::f))
    }

    pub(crate) fn floats(&mut self, name: &str) -> Result<Option<Vec<f32>>> {
        Ok(self.attribute(name, kind::FLOATS, "a list of floats")?.map(|attribute| attribute.floats.clone()))
    }

    pub(crate) fn string(&mut self, name: &str) -> Result<Option<String>> {
        Ok(self
            .attribute(name, kind::STRING, "a string")?
            .map(|attribute| String::from_utf8_lossy(attribute.s()).into()))
    }

    /// A dense or sparse tensor.
    pub(crate) fn tensor(&mut self, name: &str, is_sparse: bool) -> Result<Option<Data>> {
        let Some(attribute) =
            self.attribute(name, if is_sparse { kind::SPARSE_TENSOR } else { kind::TENSOR }, "a tensor")?
        else {
            return Ok(None);
        };
        let array = match (&attribute.t, &attribute.sparse_tensor) {
            (Some(dense), _) => tensor::decode(dense, self.model.0.folder.as_deref())?,
            (_, Some(sparse)) => tensor::decode_sparse(sparse, self.model.0.folder.as_deref())?,
            _ => return Err(Error::invalid(format!("attribute `{name}`"), "holds no tensor")),
        };
        array.to_device(self.on_device(array.element_type())).map(Some)
    }

    pub(crate) fn on_device(&mut self, element_type: ElementType) -> DType {
        on_device(self.ir, element_type)
    }

    /// A list that is the attribute `name` before opset `since`, and the input at `position` from then on.
    pub(crate) fn ints_or_input(
        &mut self,
        name: &str,
        position: usize,
        since: i64,
    ) -> Result<Option<Vec<i64>>> {
        if self.opset() < since {
            return self.ints(name);
        }
        self.optional_input(position)
            .map(|value| self.known_ints(value).map_err(|error| error.within(name)))
            .transpose()
    }

    /// The elements of a value that must be known now, because shapes depend on them.
    fn known_ints(&mut self, value: ValueId) -> Result<Vec<i64>> {
        let ty = &self.ir[value].ty;
        ensure!(ty.dtype.is_integer() && ty.len() <= MAX_RANK, ty, "is not a short list of integers");
        let values = evaluate(self.ir, &[value], self.given)?.remove(0);
        Ok(integers(&values)
            .unwrap_or_default()
            .into_iter()
            .map(|value| value.min(i64::MAX.into()) as i64)
            .collect())
    }

    /// Adds a node that has one output.
    pub(crate) fn add(&mut self, op: impl Op, inputs: &[ValueId]) -> Result<ValueId> {
        Ok(self.add_with_outputs(op, inputs)?[0])
    }

    pub(crate) fn add_with_outputs(&mut self, op: impl Op, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        self.ir.add_node(&self.provenance, Arc::new(op), inputs)
    }

    pub(crate) fn add_constant(&mut self, values: Data) -> ValueId {
        self.ir.add_constant(&self.proto.label(), values)
    }

    /// `value` in another shape, with no node if it has that shape already.
    pub(crate) fn reshaped(&mut self, value: ValueId, shape: Vec<usize>) -> Result<ValueId> {
        if self.ir[value].ty.shape == shape { Ok(value) } else { self.add(Reshape { shape }, &[value]) }
    }

    fn attribute(&mut self, name: &str, kind: i32, what: &str) -> Result<Option<&'a AttributeProto>> {
        let found = self.proto.attribute.iter().find(|attribute| attribute.name == name);
        self.unread.retain(|attribute| attribute.name != name);
        // The oldest files do not state an attribute's kind.
        ensure!(
            found.is_none_or(|found| [kind, 0].contains(&found.kind)),
            format!("attribute `{name}`"),
            "must be {what}"
        );
        Ok(found)
    }

    fn finish(&self, outputs: usize) -> Result<()> {
        // This attribute of the first opsets was a hint about memory, with no effect on results.
        if let Some(attribute) =
            self.unread.iter().find(|attribute| self.opset() >= 6 || attribute.name != "consumed_inputs")
        {
            return Err(Error::invalid(
                format!("attribute `{}`", attribute.name),
                format!("is not supported at opset {}", self.opset()),
            ));
        }
        ensure!(
            self.inputs.iter().skip(self.inputs_read).all(Option::is_none),
            "inputs",
            "at most {} are taken at opset {}",
            self.inputs_read,
            self.opset()
        );
        ensure!(
            self.proto.output.iter().skip(outputs).all(String::is_empty),
            "outputs",
            "at most {outputs} are given"
        );
        Ok(())
    }
}

/// An attribute or input that must be there.
pub(crate) fn required<T>(name: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::invalid(format!("`{name}`"), "is required"))
}

/// An axis of a tensor with `rank` dimensions. Negative ones count from the end.
pub(crate) fn axis(axis: i64, rank: usize) -> Result<usize> {
    let rank = rank as i64;
    ensure!((-rank..rank).contains(&axis), format!("axis {axis}"), "is out of range for rank {rank}");
    Ok((if axis < 0 { axis + rank } else { axis }) as usize)
}

/// Distinct axes, in the order given.
pub(crate) fn axes(given: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut axes = Vec::new();
    for &each in given {
        let each = axis(each, rank)?;
        ensure!(!axes.contains(&each), format!("axes {given:?}"), "name axis {each} twice");
        axes.push(each);
    }
    Ok(axes)
}
