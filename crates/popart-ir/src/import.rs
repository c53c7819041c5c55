//! Turns a model's nodes into IR, for given input shapes. Each operator's own file reads its nodes through [`Import`].

use std::sync::Arc;

use poplar_sim::{DType, Data, ensure};
use rustc_hash::FxHashMap;

use crate::array::integers;
use crate::ir::{Ir, Origin, Output, Type, ValueId};
use crate::onnx::proto::{AttributeProto, NodeProto, attribute_kind as kind};
use crate::onnx::tensor;
use crate::ops::{Op, Reshape};
use crate::passes::evaluate;
use crate::{Array, ElementType, Error, Model, Result};

/// No tensor has more dimensions than this, so no list of sizes or axes is longer.
const MAX_RANK: usize = 64;

/// `shapes` has the shape of each of the model's inputs. `given` is consulted if an input's value decides a shape.
pub(crate) fn import(model: &Model, shapes: &[Vec<usize>], given: &[(&str, Array)]) -> Result<Ir> {
    let (mut ir, mut names, mut uses_f64) = (Ir::default(), FxHashMap::default(), false);
    let mut on_device = |element_type: ElementType| {
        uses_f64 |= element_type == ElementType::F64;
        element_type.on_device()
    };
    for (input, shape) in model.inputs().iter().zip(shapes) {
        let ty = Type::new(input.element_type.map_or(DType::F32, &mut on_device), shape);
        names.insert(&*input.name, ir.add_value(&input.name, ty, Origin::Input));
    }
    for (name, array) in &model.0.initializers {
        names.insert(name, ir.add_constant(name, array.to_device(on_device(array.element_type()))?));
    }
    for &(position, operator) in &model.0.nodes {
        let proto = &model.0.graph.node[position];
        let inputs =
            proto.input.iter().map(|name| names.get(&**name).copied().filter(|_| !name.is_empty())).collect();
        let unread = proto.attribute.iter().filter(|attribute| !attribute.name.starts_with("__")).collect();
        let first_new = ir.next_value();
        let mut node =
            Import { ir: &mut ir, model, proto, given, inputs, inputs_read: 0, unread, uses_f64: false };
        let results =
            (operator.import)(&mut node).and_then(|results| node.finish(results.len()).map(|()| results));
        uses_f64 |= node.uses_f64;
        let results = results.map_err(|error| error.within(proto.place()))?;
        for (name, value) in proto.output.iter().zip(results).filter(|(name, _)| !name.is_empty()) {
            names.insert(name, value);
            if value >= first_new {
                ir[value].name.clone_from(name);
            }
        }
    }
    for output in model.outputs() {
        let value = names[&*output.name];
        let element_type = output.element_type.unwrap_or(ir[value].ty.dtype.into());
        let computed = ir[value].ty.dtype;
        ensure!(
            element_type.on_device() == computed,
            format!("output `{}`", output.name),
            "is declared as {element_type}, but is {computed}"
        );
        ir.outputs.push(Output { name: output.name.clone(), value, element_type });
    }
    if uses_f64 {
        tracing::warn!("the model uses float64, which runs as float32 on the IPU");
    }
    Ok(ir)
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
    uses_f64: bool,
}

impl<'a> Import<'a> {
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
        self.uses_f64 |= element_type == ElementType::F64;
        element_type.on_device()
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
        self.ir.add_node(&self.proto.label(), Arc::new(op), inputs)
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
