//! Reading one node: its inputs, attributes and annotations.

use poplar_sim::{DType, Data, ensure};

use super::{Item, Scope, on_device};
use crate::ir::{Ir, Origin, Output, Provenance, Sink, ValueId};
use crate::limits::sizes;
use crate::onnx::proto::{AttributeProto, GraphProto, NodeProto, attribute_kind as kind};
use crate::onnx::tensor;
use crate::ops::Emit;
use crate::ops::{self, Identity};
use crate::{ElementType, Error, Result};

const MAX_STAGES: usize = 1024;

/// One ONNX node while it is imported. Any attribute or input that its operator does not ask for is an error.
pub(crate) struct Import<'a> {
    pub ir: &'a mut Ir,
    pub(super) scope: &'a Scope<'a>,
    proto: &'a NodeProto,
    pub(super) inputs: Vec<Option<ValueId>>,
    inputs_read: usize,
    unread: Vec<&'a AttributeProto>,
    pub(super) provenance: Provenance,
    /// Its results, if they need not be tensors.
    pub(super) items: Option<Vec<Item>>,
}

impl Emit for Import<'_> {
    fn ir(&self) -> &Ir {
        self.ir
    }

    fn sink(&mut self) -> (&mut Ir, &Provenance) {
        (self.ir, &self.provenance)
    }
}

impl<'a> Import<'a> {
    pub(super) fn new(ir: &'a mut Ir, scope: &'a Scope<'a>, proto: &'a NodeProto) -> Self {
        let inputs: Vec<_> = proto.input.iter().map(|name| scope.find(name)).collect();
        let computed = inputs.iter().flatten().find_map(|&input| ir.producer(input));
        let ipu = computed.map_or(scope.ipu, |producer| ir[producer].provenance.ipu);
        let provenance =
            Provenance { name: format!("{}{}", scope.prefix, proto.label()), ipu, ..Provenance::default() };
        let unread = proto.attribute.iter().filter(|attribute| !attribute.name.starts_with("__")).collect();
        Self { ir, scope, proto, inputs, inputs_read: 0, unread, provenance, items: None }
    }

    /// Imports the node. Each result is a new value, so that it can have a name and a gradient of its own.
    pub(super) fn read(&mut self) -> Result<Vec<Item>> {
        let operator = ops::find(self.proto).expect("the model's operators were checked");
        self.read_annotations()?;
        let format = self.widen_inputs()?;
        if let Some(dtype) = self.inputs.first().copied().flatten().map(|first| self.dtype(first)) {
            ensure!(
                operator.takes.allows(dtype),
                "input",
                "must hold {}, not {dtype}",
                operator.takes.name()
            );
        }
        self.check_tensors(|position| operator.containers.contains(&position))?;
        let first_new = self.ir.next_value();
        let returned = (operator.import)(self)?;
        let mut items = self.items.take().unwrap_or_else(|| returned.into_iter().map(Item::Tensor).collect());
        self.finish(items.len())?;
        items.truncate(self.outputs());
        let mut results: Vec<_> = items.iter().filter_map(Item::tensor).collect();
        if let Some(format) = format {
            self.restore_format(&mut results, format)?;
        }
        for position in 0..results.len() {
            if results[position] < first_new || results[..position].contains(&results[position]) {
                results[position] = self.add(Identity, &[results[position]])?;
            }
        }
        let tensors = items.iter_mut().filter(|item| item.tensor().is_some());
        tensors.zip(results).for_each(|(item, result)| *item = Item::Tensor(result));
        Ok(items)
    }

    /// The node's name.
    pub(crate) fn name(&self) -> &str {
        &self.provenance.name
    }

    pub(crate) fn proto(&self) -> &'a NodeProto {
        self.proto
    }

    /// Into how many parts the batch will be cut.
    pub(crate) fn parts(&self) -> usize {
        self.scope.settings.parts
    }

    /// Whether the session trains the model.
    pub(crate) fn is_training(&self) -> bool {
        self.scope.settings.is_training
    }

    /// Whether the node is to act as in inference, whatever it says.
    pub(crate) fn is_evaluating(&self) -> bool {
        self.scope.settings.is_evaluating
    }

    /// What the node's random numbers are drawn from.
    pub(crate) fn random_seed(&self) -> ValueId {
        self.scope.seed
    }

    /// Has `build` work on `x` as f32, even when the model runs in half precision. An f64 stays one.
    pub(crate) fn widened<T>(
        &mut self,
        x: ValueId,
        build: impl FnOnce(&mut Self, ValueId) -> Result<T>,
    ) -> Result<T> {
        let wide = if self.dtype(x) == DType::F64 { DType::F64 } else { DType::F32 };
        self.precisely(|node| node.cast(x, wide).and_then(|x| build(node, x)))
    }

    /// Has `build` add nodes that keep their types when the model runs in half precision.
    pub(crate) fn precisely<T>(&mut self, build: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outer = std::mem::replace(&mut self.provenance.keeps_precision, true);
        let result = build(self);
        self.provenance.keeps_precision = outer;
        result
    }

    /// As [`widened`](Self::widened), with a result that has the type of `x` again.
    pub(crate) fn in_f32(
        &mut self,
        x: ValueId,
        build: impl FnOnce(&mut Self, ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let result = self.widened(x, build)?;
        self.cast(result, self.dtype(x))
    }

    /// Has each training step replace `input` by what `make` gives for it, if that is an initializer which the session keeps.
    /// A layer that runs again goes on from its last update.
    pub(crate) fn update(
        &mut self,
        input: ValueId,
        make: impl FnOnce(&mut Self, ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let statistic = self.statistic_behind(input);
        let is_its_update = |output: &Output| output.sink == Sink::Assign(statistic);
        let earlier = self
            .ir
            .is_assigned(statistic)
            .then(|| self.ir.outputs().iter().position(is_its_update))
            .flatten();
        let old = earlier.map_or(input, |position| self.ir.outputs()[position].value);
        let old = self.cast(old, self.dtype(input))?;
        let new = make(self, old)?;
        if let Origin::Weight(_) = self.ir[statistic].origin {
            let kept = self.cast(new, self.dtype(statistic))?;
            match earlier {
                Some(position) => self.ir.redirect_output(position, kept),
                None => {
                    self.ir.add_output(Output::new(&self.ir[statistic].name, kept, Sink::Assign(statistic)))
                }
            }
        }
        Ok(new)
    }

    /// The source that `input` is a copy or an update of, or else the input itself.
    fn statistic_behind(&self, input: ValueId) -> ValueId {
        // The input may have been widened from the format that the statistic is kept in.
        let position = self.inputs.iter().position(|&own| own == Some(input));
        let mut value =
            position.and_then(|position| self.scope.find(&self.proto.input[position])).unwrap_or(input);
        while let Some(copy) =
            self.ir.producer(value).filter(|&node| self.ir[node].downcast() == Some(&Identity))
        {
            value = self.ir[copy].inputs()[0];
        }
        let replaced =
            |output: &Output| if let Sink::Assign(statistic) = output.sink { Some(statistic) } else { None };
        self.ir.outputs_of(value).find_map(replaced).unwrap_or(value)
    }

    /// Takes in those of PopART's annotations that have an effect here.
    fn read_annotations(&mut self) -> Result<()> {
        if let Some(placement) = self.scope.settings.placement {
            self.provenance.ipu = self.count(placement)?.unwrap_or(self.provenance.ipu);
            self.provenance.stage = self.count("__pipeline_stage")?;
        }
        ensure!(
            self.provenance.stage.is_none_or(|stage| stage < MAX_STAGES),
            "attribute `__pipeline_stage`",
            "must be below {MAX_STAGES}"
        );
        self.provenance.recomputes = match self.int("__recompute_output_in_backward_pass")? {
            None | Some(0 | 3) => None,
            Some(choice @ (1 | 2)) => Some(choice == 2),
            Some(other) => {
                return Err(Error::invalid(
                    "attribute `__recompute_output_in_backward_pass`",
                    format!("is {other}, not 0 to 3"),
                ));
            }
        };
        self.provenance.excluded_patterns = self.strings("__exclude_patterns")?.unwrap_or_default();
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

    pub(crate) fn outputs(&self) -> usize {
        self.proto.output.len()
    }

    pub(crate) fn has_output(&self, position: usize) -> bool {
        self.proto.output.get(position).is_some_and(|name| !name.is_empty())
    }

    pub(crate) fn opset(&self) -> i64 {
        self.proto.opset(self.scope.settings.opset)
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

    /// The inputs from `first` on, of which there may be none.
    pub(crate) fn inputs_from(&mut self, first: usize) -> Result<Vec<ValueId>> {
        (first..self.inputs.len()).map(|position| self.input(position)).collect()
    }

    /// The attribute `axis`, as an axis of `of`.
    pub(crate) fn axis(&mut self, default: i64, of: ValueId) -> Result<usize> {
        axis(self.int("axis")?.unwrap_or(default), self.rank(of))
    }

    /// An attribute that counts something.
    pub(crate) fn count(&mut self, name: &str) -> Result<Option<usize>> {
        self.int(name)?.map(|value| sizes(name, &[value]).map(|sizes| sizes[0])).transpose()
    }

    /// An attribute that names one of `choices`, of which the first is the default.
    pub(crate) fn choice<T: Copy>(&mut self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let Some(given) = self.string(name)? else { return Ok(choices[0].1) };
        choices.iter().find(|(known, _)| *known == given).map(|&(_, choice)| choice).ok_or_else(|| {
            let known: Vec<_> = choices.iter().map(|(known, _)| format!("`{known}`")).collect();
            Error::invalid(format!("attribute `{name}`"), format!("is `{given}`, not {}", known.join(" or ")))
        })
    }

    /// An attribute that names an element type.
    pub(crate) fn element_type(&mut self, name: &str) -> Result<Option<DType>> {
        self.int(name)?.map(|number| Ok(self.on_device(ElementType::from_onnx(number)?))).transpose()
    }

    pub(crate) fn graph(&mut self, name: &str) -> Result<&'a GraphProto> {
        required(name, self.optional_graph(name)?)
    }

    pub(crate) fn optional_graph(&mut self, name: &str) -> Result<Option<&'a GraphProto>> {
        Ok(self.attribute(name, kind::GRAPH, "a graph")?.and_then(|attribute| attribute.g.as_ref()))
    }

    pub(crate) fn strings(&mut self, name: &str) -> Result<Option<Vec<String>>> {
        let texts = |list: &AttributeProto| {
            list.strings.iter().map(|text| String::from_utf8_lossy(text).into()).collect()
        };
        Ok(self.attribute(name, kind::STRINGS, "a list of strings")?.map(texts))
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
            (Some(dense), _) => tensor::decode(dense)?,
            (_, Some(sparse)) => tensor::decode_sparse(sparse)?,
            _ => return Err(Error::invalid(format!("attribute `{name}`"), "holds no tensor")),
        };
        array.to_device(self.on_device(array.element_type())).map(Some)
    }

    pub(crate) fn on_device(&mut self, element_type: ElementType) -> DType {
        on_device(self.ir, element_type)
    }

    /// Accepts an attribute that has no effect here.
    pub(crate) fn ignore(&mut self, name: &str) {
        self.unread.retain(|attribute| attribute.name != name);
    }

    fn attribute(&mut self, name: &str, kind: i32, what: &str) -> Result<Option<&'a AttributeProto>> {
        let found = self.proto.attribute.iter().find(|attribute| attribute.name == name);
        self.ignore(name);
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
