//! Keeps Python's `TypedDict`s the same as the options.

use std::any::TypeId;
use std::fmt::Write;

use clap::{Arg, ArgAction, Command};

use crate::generation::LengthOptions;
use crate::keywords::parser;
use crate::shapes::Bound;
use crate::target::Choice;
use crate::training::LossScaling;
use crate::{
    DeviceOptions, EngineOptions, GenerationOptions, Ids, ModelOptions, TargetOptions, TrainingOptions,
};

const HEAD: &str = r#""""The keyword options. Each means what the command's flag of that name does.

This file is written from `crates/popsim-options`, by `UPDATE_EXPECT=1 cargo test -p popsim-options`.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

from ._target import Target
"#;

fn python_type(arg: &Arg) -> String {
    let is_list = matches!(arg.get_action(), ArgAction::Append);
    let choices =
        Vec::from_iter(arg.get_possible_values().iter().map(|choice| format!("{:?}", choice.get_name())));
    let types = [
        (TypeId::of::<bool>(), "bool"),
        (TypeId::of::<usize>(), "int"),
        (TypeId::of::<u64>(), "int"),
        (TypeId::of::<f32>(), "float"),
        (TypeId::of::<f64>(), "float"),
        (TypeId::of::<String>(), if is_list { "Sequence[str]" } else { "str" }),
        (TypeId::of::<[f32; 2]>(), "Sequence[float]"),
        (TypeId::of::<Ids>(), "Sequence[int]"),
        (TypeId::of::<Bound<usize>>(), "Mapping[str, int]"),
        (TypeId::of::<Bound<Vec<usize>>>(), "Mapping[str, Sequence[int]]"),
        (TypeId::of::<LossScaling>(), r#"float | Literal["auto"]"#),
        (TypeId::of::<Choice>(), "str | os.PathLike[str] | Target"),
    ];
    match types.into_iter().find(|(id, _)| arg.get_value_parser().type_id() == *id) {
        Some((_, name)) => name.into(),
        None if choices.is_empty() => panic!("`{}` has a type that Python has no name for yet", arg.get_id()),
        None => format!("Literal[{}]", choices.join(", ")),
    }
}

#[test]
fn python_has_a_type_for_each_option() {
    let classes: [(&str, &str, Command); 7] = [
        ("TargetOptions", "TypedDict", parser::<TargetOptions>()),
        ("EngineOptions", "TypedDict", parser::<EngineOptions>()),
        ("DeviceOptions", "TargetOptions, EngineOptions", parser::<DeviceOptions>()),
        ("Options", "DeviceOptions", parser::<ModelOptions>()),
        ("TrainingOptions", "Options", parser::<TrainingOptions>()),
        ("LengthOptions", "TypedDict", parser::<LengthOptions>()),
        ("DecodingOptions", "LengthOptions", parser::<GenerationOptions>()),
    ];
    let mut text = HEAD.to_owned();
    let mut declared = Vec::new();
    for (name, bases, parser) in &classes {
        write!(text, "\n\nclass {name}({bases}, total=False):\n").unwrap();
        for arg in parser.get_arguments() {
            if !declared.contains(&arg.get_id()) {
                declared.push(arg.get_id());
                writeln!(text, "    {}: {}", arg.get_id(), python_type(arg)).unwrap();
            }
        }
    }
    expect_test::expect_file!["../../popsim-py/python/popsim/_keywords.py"].assert_eq(&text);
}
