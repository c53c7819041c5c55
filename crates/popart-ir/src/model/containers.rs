//! Inputs that are sequences or optionals. The device is fed only tensors.

use rustc_hash::FxHashSet;

use super::Model;
use crate::onnx::element_name;
use crate::onnx::proto::NodeProto;
use crate::{Array, ValueInfo};

impl Model {
    /// This model with an input for each tensor that is `given` of a sequence or optional, and nodes that put those together.
    #[doc(hidden)]
    pub fn with_elements_of(&self, given: &[(&str, Array)]) -> Self {
        if self.inputs().iter().all(|input| !input.is_sequence && !input.is_optional) {
            return self.clone();
        }
        let given: FxHashSet<_> = given.iter().map(|(name, _)| *name).collect();
        let (mut inputs, mut nodes) = (Vec::new(), Vec::new());
        for input in self.inputs() {
            let tensor =
                |name: &String| ValueInfo::tensor(name.clone(), input.element_type, input.dims.clone());
            if !input.is_sequence && (!input.is_optional || given.contains(&*input.name)) {
                inputs.push(tensor(&input.name));
                continue;
            }
            let names = (0..).map(|position| element_name(&input.name, position));
            let elements =
                Vec::from_iter(names.take_while(|name| input.is_sequence && given.contains(&**name)));
            inputs.extend(elements.iter().map(tensor));
            let op_type = match (elements.is_empty(), input.is_optional) {
                (false, _) => "SequenceConstruct",
                (true, false) => "SequenceEmpty",
                (true, true) => "Optional",
            };
            let output = vec![input.name.clone()];
            nodes.push(NodeProto {
                op_type: op_type.into(),
                input: elements,
                output,
                ..NodeProto::default()
            });
        }
        self.edited(|contents| {
            contents.graph.input = inputs.iter().map(ValueInfo::to_proto).collect();
            contents.graph.node.splice(..0, nodes.clone());
            contents.nodes.splice(..0, nodes);
            contents.inputs = inputs;
        })
    }
}
