//! What runs when.

use std::ops::Range;
use std::sync::Arc;

use crate::graph::Label;
use crate::{ComputeSet, RemoteBuffer, ReplicaGroups, Stream, Tensor};

/// A sequence of steps and control flow. Programs are checked when they are compiled.
#[derive(Clone, Debug, Default)]
#[doc(alias = "Sequence")]
pub struct Program {
    pub(crate) statements: Vec<(Option<Label>, Statement)>,
}

/// A program that several places [call](Program::call), and whose code they share.
#[derive(Clone, Debug)]
pub struct Function(pub(crate) Arc<Program>);

impl Function {
    /// A function with this body.
    #[doc(alias = "addFunction")]
    pub fn new(body: Program) -> Self {
        Self(Arc::new(body))
    }
}

/// A part of a [pipeline](Program::pipeline).
#[derive(Clone, Debug)]
pub struct Stage {
    pub(crate) name: Option<String>,
    pub(crate) rounds: Range<u64>,
    pub(crate) body: Program,
}

impl Stage {
    /// A part that runs `body` once in each of these rounds.
    pub fn new(rounds: Range<u64>, body: Program) -> Self {
        Self { name: None, rounds, body }
    }

    /// Gives it a row in profiles, which it shares with the stages of the same name on its IPU.
    pub fn named(self, name: &str) -> Self {
        Self { name: Some(name.into()), ..self }
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Statement {
    Pipeline(Vec<Stage>),
    Execute(ComputeSet),
    Copy { from: Tensor, to: Tensor },
    CopyToNextReplica { from: Tensor, to: Tensor, groups: ReplicaGroups },
    FromHost { stream: Stream, to: Tensor },
    ToHost { from: Tensor, stream: Stream },
    FromRemote { buffer: RemoteBuffer, rows: Option<Tensor>, to: Tensor },
    ToRemote { from: Tensor, buffer: RemoteBuffer },
    Repeat { count: u64, body: Program },
    RepeatWhile { prepare: Program, condition: Tensor, body: Program, expected: u64 },
    Switch { selector: Tensor, cases: Vec<(i64, Program)>, default: Program },
    Call(Function),
    WriteUndef(Tensor),
    Print { title: String, tensor: Tensor },
}

impl Program {
    /// A program that does nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends `next`.
    pub fn push(&mut self, next: Self) {
        self.statements.extend(next.statements);
    }

    /// These programs, one after another.
    pub fn sequence(programs: impl IntoIterator<Item = Self>) -> Self {
        Self { statements: programs.into_iter().flat_map(|program| program.statements).collect() }
    }

    /// Runs every vertex of a compute set.
    pub fn execute(set: ComputeSet) -> Self {
        Self::of(Statement::Execute(set))
    }

    /// Copies between tensors of the same type and length. Everything is read before anything is written.
    pub fn copy(from: &Tensor, to: &Tensor) -> Self {
        Self::of(Statement::Copy { from: from.clone(), to: to.clone() })
    }

    /// As [`copy`](Self::copy), but each replica's `from` goes to the `to` of the next member of its group, and the
    /// last member's to the first. It is a fault if control flow brings only some members of a group here.
    #[doc(alias = "CrossReplicaCopy")]
    pub fn copy_to_next_replica(from: &Tensor, to: &Tensor, groups: ReplicaGroups) -> Self {
        Self::of(Statement::CopyToNextReplica { from: from.clone(), to: to.clone(), groups })
    }

    /// Copies the next item of an input stream to a tensor.
    pub fn copy_from_host(stream: Stream, to: &Tensor) -> Self {
        Self::of(Statement::FromHost { stream, to: to.clone() })
    }

    /// Appends a tensor to an output stream.
    pub fn copy_to_host(from: &Tensor, stream: Stream) -> Self {
        Self::of(Statement::ToHost { from: from.clone(), stream })
    }

    /// Copies a remote buffer to a tensor of the same type and length on its IPU.
    pub fn copy_from_remote(buffer: RemoteBuffer, to: &Tensor) -> Self {
        Self::of(Statement::FromRemote { buffer, rows: None, to: to.clone() })
    }

    /// Copies those slices of a remote buffer's first dimension that the integers in `rows` name. A negative one counts
    /// from the end, and one that is out of range is a fault.
    pub fn copy_rows_from_remote(buffer: RemoteBuffer, rows: &Tensor, to: &Tensor) -> Self {
        Self::of(Statement::FromRemote { buffer, rows: Some(rows.clone()), to: to.clone() })
    }

    /// Overwrites a remote buffer with a tensor of the same type and length on its IPU.
    pub fn copy_to_remote(from: &Tensor, buffer: RemoteBuffer) -> Self {
        Self::of(Statement::ToRemote { from: from.clone(), buffer })
    }

    /// Runs `body` `count` times.
    pub fn repeat(count: u64, body: Self) -> Self {
        Self::of(Statement::Repeat { count, body })
    }

    /// A loop in each round of which those stages run, in this order, whose rounds include it. Stages on different IPUs
    /// overlap, so staggered rounds make a pipeline fill, flow and drain.
    pub fn pipeline(stages: impl IntoIterator<Item = Stage>) -> Self {
        Self::of(Statement::Pipeline(stages.into_iter().collect()))
    }

    /// Runs `prepare`, then stops if the one integer or bool in `condition` is 0, else runs `body` and begins again.
    #[doc(alias = "RepeatWhileTrue")]
    pub fn repeat_while(prepare: Self, condition: &Tensor, body: Self) -> Self {
        Self::repeat_while_expecting(1, prepare, condition, body)
    }

    /// As [`repeat_while`](Self::repeat_while), but a profile without data counts `expected` iterations instead of one.
    pub fn repeat_while_expecting(expected: u64, prepare: Self, condition: &Tensor, body: Self) -> Self {
        Self::of(Statement::RepeatWhile { prepare, condition: condition.clone(), body, expected })
    }

    /// Runs `otherwise` if the one integer or bool in `condition` is 0, else `then`.
    #[doc(alias = "If")]
    pub fn if_else(condition: &Tensor, then: Self, otherwise: Self) -> Self {
        Self::switch(condition, [(0, otherwise)], then)
    }

    /// Runs the case that the one integer or bool in `selector` names, or `default` if there is none.
    pub fn switch(selector: &Tensor, cases: impl IntoIterator<Item = (i64, Self)>, default: Self) -> Self {
        Self::of(Statement::Switch {
            selector: selector.clone(),
            cases: cases.into_iter().collect(),
            default,
        })
    }

    /// Runs a function.
    pub fn call(function: &Function) -> Self {
        Self::of(Statement::Call(function.clone()))
    }

    /// Declares that a tensor's values are no longer needed. Before a series of partial writes, this lets the
    /// variable's memory be used for something else until then.
    pub fn write_undef(tensor: &Tensor) -> Self {
        Self::of(Statement::WriteUndef(tensor.clone()))
    }

    /// Hands a tensor's values to [`Engine::on_print`](crate::Engine::on_print).
    pub fn print_tensor(title: &str, tensor: &Tensor) -> Self {
        Self::of(Statement::Print { title: title.into(), tensor: tensor.clone() })
    }

    fn of(statement: Statement) -> Self {
        Self { statements: vec![(None, statement)] }
    }
}
