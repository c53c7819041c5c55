//! What PyTorch's default exporter writes down about the program that it was given.

use indexmap::IndexMap;
use prost::Message;
use rustc_hash::FxHashMap;

use crate::onnx::proto::{GraphProto, NodeProto, ValueInfoProto, metadata};

const SIGNATURE_KEY: &str = "pkg.torch.export.ExportedProgram.graph_signature";

/// A parameter, buffer or constant of the module.
pub(super) struct Member {
    /// As in the state dict.
    pub name: String,
    pub is_parameter: bool,
}

/// The program's inputs, by the names that its calls use. The user's own inputs have no member.
pub(super) fn signature(graph: &GraphProto) -> Option<IndexMap<String, Option<Member>>> {
    let text = metadata(&graph.metadata_props, SIGNATURE_KEY)?;
    let (inputs, _) = text.split_once("# inputs")?.1.split_once("# outputs")?;
    let entry = |line: &str| {
        let (placeholder, kind) = line.split_once(": ")?;
        let member = |&name: &&str| Member { name: name.into(), is_parameter: kind.starts_with("PARAMETER") };
        Some((placeholder.to_owned(), quoted(kind).first().map(member)))
    };
    Some(inputs.lines().filter_map(entry).collect())
}

/// The names of the values that the program returns.
pub(super) fn outputs(graph: &GraphProto) -> Vec<String> {
    let text = metadata(&graph.metadata_props, SIGNATURE_KEY).unwrap_or_default();
    text.lines().filter_map(|line| line.trim().strip_suffix(": USER_OUTPUT")).map(String::from).collect()
}

/// For each tensor that was folded, the names of all that went into it.
pub(super) fn folded_from(graph: &GraphProto) -> FxHashMap<String, Vec<String>> {
    let of_value = |info: ValueInfoProto| {
        let list = metadata(&info.metadata_props, "pkg.onnxscript.optimizer.folded_from")?;
        Some((info.name, quoted(&list).into_iter().map(String::from).collect()))
    };
    graph.value_info.iter().filter_map(|info| of_value(ValueInfoProto::decode(info.clone()).ok()?)).collect()
}

/// The call of PyTorch's that a node came from. One call may have become several nodes.
#[derive(Debug, PartialEq)]
pub(super) struct Call {
    /// That of its result, such as `linear_2`.
    pub name: String,
    pub operator: String,
    /// How many calls used its result.
    pub users: usize,
    /// As they are written. The last has the keywords.
    pub arguments: Vec<String>,
    /// The innermost module that it ran in, or nothing for the model itself.
    pub module: String,
    /// The exporter's rewrites that made the node.
    pub rules: String,
    /// Python's stack at the call: for each frame, its place and then its line of source.
    pub stack: String,
}

impl Call {
    pub(super) fn of(node: &NodeProto) -> Option<Self> {
        let text = |key| metadata(&node.metadata_props, key);
        let scopes = text("pkg.torch.onnx.name_scopes").unwrap_or_default();
        let module = quoted(&scopes).into_iter().nth_back(1).unwrap_or_default().to_owned();
        let rules = text("pkg.onnxscript.rewriter.rule_name").unwrap_or_default();
        let stack = text("pkg.torch.onnx.stack_trace").unwrap_or_default();
        Some(Self { module, rules, stack, ..Self::parse(&text("pkg.torch.onnx.fx_node")?)? })
    }

    /// Takes a line like `%add : [num_users=1] = call_function[target=torch.ops.aten.add.Tensor](args = (%x, 1), kwargs = {})`.
    fn parse(line: &str) -> Option<Self> {
        let (name, rest) = line.strip_prefix('%')?.split_once(" : [num_users=")?;
        let (users, rest) = rest.split_once(']')?;
        let (target, rest) = rest.split_once("target=")?.1.split_once("](args = (")?;
        let (positional, keywords) = rest.rsplit_once("), kwargs = ")?;
        let mut depth = 0;
        let is_separator = |letter| {
            depth += i64::from("([{".contains(letter)) - i64::from(")]}".contains(letter));
            letter == ',' && depth == 0
        };
        let arguments = positional.split(is_separator).map(str::trim).filter(|argument| !argument.is_empty());
        Some(Self {
            name: name.into(),
            operator: target.split('.').nth(3).unwrap_or(target).into(),
            users: users.parse().ok()?,
            arguments: arguments.chain([keywords]).map(String::from).collect(),
            module: String::new(),
            rules: String::new(),
            stack: String::new(),
        })
    }

    /// The names of the values that it takes.
    pub(super) fn references(&self) -> impl Iterator<Item = &str> {
        self.arguments.iter().flat_map(|argument| references(argument))
    }

    /// A positional argument, as it is written.
    pub(super) fn argument(&self, position: usize) -> Option<&str> {
        self.arguments[..self.arguments.len() - 1].get(position).map(String::as_str)
    }

    /// The name of the value at a position, unless a literal is there.
    pub(super) fn reference(&self, position: usize) -> Option<&str> {
        self.argument(position)?.strip_prefix('%')
    }

    /// Whether it ran under `no_grad` or `autocast`. The exporter runs such a block as code of its own making.
    pub(super) fn is_in_block(&self) -> bool {
        self.stack.starts_with("File \"<eval_with_key>") && self.stack.contains(" = torch.ops.")
    }

    /// The lines of source on its stack that call `detach`.
    pub(super) fn detaching_lines(&self) -> impl Iterator<Item = &str> {
        self.stack.lines().filter(|line| line.contains(".detach("))
    }

    /// Whether a keyword scales an argument, which the exporter may have done beforehand.
    pub(super) fn has_factor(&self) -> bool {
        self.arguments.last().is_some_and(|keywords| keywords.contains("alpha") || keywords.contains("beta"))
    }
}

fn references(text: &str) -> impl Iterator<Item = &str> {
    let is_end = |letter: char| !letter.is_alphanumeric() && letter != '_';
    text.split('%').skip(1).filter_map(move |rest| rest.split(is_end).next())
}

/// The operator that a value is named after: `mul` for `mul_2`.
pub(super) fn stem(name: &str) -> &str {
    let without_number = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
    without_number.strip_suffix('_').unwrap_or(name)
}

/// The strings in one of Python's lists.
fn quoted(text: &str) -> Vec<&str> {
    text.split('\'').skip(1).step_by(2).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_keeps_its_arguments_in_their_places() {
        let line = "%layer_norm_1 : [num_users=2] = call_function[target=torch.ops.aten.layer_norm.default](args = \
                    (%add, [4, 16], None, %p_bias, 1e-05), kwargs = {mask: %b_mask})";
        let call = Call::parse(line).unwrap();
        assert_eq!((stem(&call.name), &*call.operator, call.users), ("layer_norm", "layer_norm", 2));
        assert_eq!(
            [0, 1, 2, 3, 5].map(|at| call.reference(at)),
            [Some("add"), None, None, Some("p_bias"), None]
        );
        assert_eq!(Vec::from_iter(call.references()), ["add", "p_bias", "b_mask"]);
        assert_eq!(Call::parse("%x : [num_users=1] = placeholder[target=x]"), None);
    }
}
