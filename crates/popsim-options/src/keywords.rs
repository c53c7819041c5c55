//! Python's keyword arguments, which go through the parser of the command's flags.

use std::error::Error as _;

use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgAction, Args, Command};
use popart_ir::{Error, Result};
use poplar_sim::ensure;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{invalid, target};

/// Values by name. Python has checked the names, and null stands for one that is not given.
#[derive(Clone, Debug)]
pub struct Keywords(Map<String, Value>);

/// The parser of some options, in which each is known by the name of its field.
pub(crate) fn parser<T: Args>() -> Command {
    let takes_whole_targets = |arg: Arg| match arg.get_id() == "target" {
        true => arg.value_parser(target::given_or_named),
        false => arg,
    };
    T::augment_args(Command::new("options")).no_binary_name(true).mut_args(takes_whole_targets)
}

impl Keywords {
    pub fn from_json(json: &str) -> Result<Self> {
        let mut values: Map<_, _> = serde_json::from_str(json).map_err(|error| invalid("options", error))?;
        values.retain(|_, value| !value.is_null());
        Ok(Self(values))
    }

    /// Reads those that are among the options `T`.
    pub fn parse<T: Args>(&self) -> Result<T> {
        let parser = parser::<T>();
        let mut given = Vec::new();
        for arg in parser.get_arguments() {
            if let Some(value) = self.0.get(arg.get_id().as_str()) {
                given.push((arg, words(arg, value)?));
            }
        }
        let matches = parser.clone().try_get_matches_from(given.iter().flat_map(|(_, words)| words));
        matches
            .and_then(|matches| T::from_arg_matches(&matches))
            .map_err(|error| explain(&parser, &given, &error))
    }

    /// An argument that only Python has, such as a prompt.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let read = |value| T::deserialize(value).map_err(|error| invalid(format!("`{name}`"), error));
        self.0.get(name).map(read).transpose()
    }

    pub fn or<T: DeserializeOwned>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.get(name)?.unwrap_or(default))
    }
}

/// What would be typed for an option to have this value.
fn words(arg: &Arg, value: &Value) -> Result<Vec<String>> {
    let place = format!("`{}`", arg.get_id());
    let flag = format!("--{}", arg.get_long().expect("every option is a flag"));
    let texts = match (arg.get_action(), value) {
        (ArgAction::SetTrue, Value::Bool(is_on)) => return Ok(Vec::from_iter(is_on.then_some(flag))),
        (ArgAction::SetTrue, other) => {
            return Err(invalid(place, format!("is `{other}`, but must be True or False")));
        }
        (ArgAction::Append, Value::Array(items)) => items.iter().map(as_word).collect(),
        (ArgAction::Append, Value::Object(named)) => {
            named.iter().map(|(name, value)| format!("{name}={}", as_word(value))).collect()
        }
        _ => vec![as_word(value)],
    };
    ensure!(!value.is_boolean(), place, "takes a value, not True or False");
    Ok(texts.into_iter().map(|text| format!("{flag}={text}")).collect())
}

pub(crate) fn as_word(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(as_word)).join(","),
        other => other.to_string(),
    }
}

/// The parser's error, with Python's names for the options.
fn explain(parser: &Command, given: &[(&Arg, Vec<String>)], error: &clap::Error) -> Error {
    let context = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
    let flags = context(ContextKind::InvalidArg);
    let is_named = |arg: &&Arg| flags.split(' ').any(|word| word.strip_prefix("--") == arg.get_long());
    let named =
        Vec::from_iter(parser.get_arguments().filter(is_named).map(|arg| format!("`{}`", arg.get_id())));
    let named = named.join(" and ");
    let value = context(ContextKind::InvalidValue);
    match (error.kind(), error.source()) {
        (ErrorKind::MissingRequiredArgument, _) => {
            let misses_the_same = |words: &[String]| {
                let Err(own) = parser.clone().try_get_matches_from(words) else { return false };
                own.get(ContextKind::InvalidArg).is_some_and(|missing| missing.to_string().contains(&flags))
            };
            let needy = given.iter().find(|(_, words)| misses_the_same(words));
            let place = needy.map_or("an option".into(), |(arg, _)| format!("`{}`", arg.get_id()));
            invalid(place, format!("needs {named}"))
        }
        (_, Some(source)) => invalid(named, format!("cannot be `{value}`: {source}")),
        _ => invalid(named, format!("is `{value}`, but must be one of {}", context(ContextKind::ValidValue))),
    }
}
