//! Shows text as it is made.

use anyhow::Result;
use popart_ir::LanguageModel;
use popsim_inputs::text::TextModel;

use crate::console;

pub(super) struct Stream<'a> {
    text: &'a TextModel,
    prompts: &'a [Vec<u32>],
    /// What has been printed of the first sequence.
    shown: String,
}

impl<'a> Stream<'a> {
    pub(super) fn new(text: &'a TextModel, prompts: &'a [Vec<u32>]) -> Self {
        Self { text, prompts, shown: String::new() }
    }

    /// A sequence as text, or without a tokenizer as ids. A decoder's own prompt comes first, since the new tokens continue it.
    fn line(&self, sequence: usize, made: &[u32]) -> Result<String> {
        let continues = !LanguageModel::needs_encoder(self.text.model.decoder());
        let ids = [if continues { &self.prompts[sequence][..] } else { &[] }, made].concat();
        Ok(self.text.text(&ids)?.unwrap_or_else(|| Vec::from_iter(made.iter().map(u32::to_string)).join(",")))
    }

    /// Prints what is new in the first sequence. A character that still lacks some bytes waits.
    pub(super) fn show(&mut self, made: &[Vec<u32>]) -> Result<()> {
        let line = self.line(0, &made[0])?;
        let whole = line.trim_end_matches(char::REPLACEMENT_CHARACTER);
        if let Some(new) = whole.strip_prefix(&self.shown) {
            console::print_part(new)?;
            self.shown = whole.into();
        }
        Ok(())
    }

    /// Ends the first sequence, and prints the others.
    pub(super) fn finish(self, made: &[Vec<u32>]) -> Result<()> {
        let first = self.line(0, &made[0])?;
        // A later token may change earlier text, and then the line is given again.
        console::print(first.strip_prefix(&self.shown).map_or_else(|| format!("\n{first}"), str::to_owned))?;
        for (sequence, ids) in made.iter().enumerate().skip(1) {
            console::print(format_args!("\n{}", self.line(sequence, ids)?))?;
        }
        console::print("")
    }
}
