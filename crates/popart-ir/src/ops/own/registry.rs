//! The operators that users have registered, in this process.

use std::collections::BTreeMap;
use std::sync::{PoisonError, RwLock};

use super::{Attributes, Own, OwnOperator};
use crate::onnx::is_standard;
use crate::onnx::proto::NodeProto;
use crate::ops::prelude::*;
use crate::ops::registry::find_built_in;

type Factory = dyn Fn(&Attributes) -> Result<Arc<dyn OwnOperator>> + Send + Sync;

/// By domain and name: the kind that profiles show, and what makes one node's operator.
static REGISTERED: RwLock<BTreeMap<(String, String), Entry>> = RwLock::new(BTreeMap::new());

type Entry = (&'static str, Arc<Factory>);

/// It stands for each of them.
pub(in crate::ops) const OPERATOR: Operator = operator("", 1, Any, import);

/// Lets every model that is loaded from now on have nodes of this `domain` and `name`. `of_node` makes the operator for one
/// node, from its attributes. Registering a name again replaces it in what is compiled afterwards.
pub fn register_operator<O: OwnOperator>(
    domain: &str,
    name: &str,
    of_node: impl Fn(&Attributes) -> Result<O> + Send + Sync + 'static,
) -> crate::Result<()> {
    let place = format!("operator `{name}` of domain `{domain}`");
    ensure!(!is_standard(domain), place, "needs a domain of its own, such as `com.example`");
    ensure!(find_built_in(domain, name).is_none(), place, "is built in");
    let factory: Arc<Factory> = Arc::new(move |attributes| Ok(Arc::new(of_node(attributes)?)));
    let mut registered = REGISTERED.write().unwrap_or_else(PoisonError::into_inner);
    let key = (domain.to_owned(), name.to_owned());
    let kind = registered.get(&key).map_or_else(|| &*format!("{domain}.{name}").leak(), |(kind, _)| *kind);
    registered.insert(key, (kind, factory));
    Ok(())
}

fn find(node: &NodeProto) -> Option<Entry> {
    let registered = REGISTERED.read().unwrap_or_else(PoisonError::into_inner);
    registered.get(&(node.domain.clone(), node.op_type.clone())).cloned()
}

pub(crate) fn is_registered(node: &NodeProto) -> bool {
    find(node).is_some()
}

fn import(node: &mut Import<'_>) -> Values {
    let (kind, factory) = find(node.proto()).expect("no operator is ever removed");
    let operator = factory(&Attributes::read(node)?)?;
    let inputs = node.inputs_from(0)?;
    let takes_half = operator.takes_half();
    let add = |node: &mut Import<'_>| node.add_with_outputs(Own { kind, operator }, &inputs);
    if takes_half { add(node) } else { node.precisely(add) }
}
