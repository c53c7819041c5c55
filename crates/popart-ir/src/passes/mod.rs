//! The row of passes from a model to IR that is ready to lower.

mod fold;
mod halve;

pub(crate) use fold::evaluate;

use crate::import::import;
use crate::patterns::Stage;
use crate::{Array, Ir, Model, Result, SessionOptions};

impl Ir {
    /// Imports a model and runs every pass short of lowering.
    ///
    /// `inputs` may be partial or empty. They bind symbolic dimensions, and supply values that decide shapes.
    pub fn prepare(model: &Model, options: &SessionOptions, inputs: &[(&str, Array)]) -> Result<Self> {
        let mut ir = import(model, &options.input_shapes(model, inputs)?, inputs)?;
        ir.prune();
        ir.verify("import")?;
        type Pass<'a> = &'a dyn Fn(&mut Ir) -> Result<()>;
        let passes: [(&str, Pass<'_>); 4] = [
            ("fold", &fold::fold_constants),
            ("recognize", &|ir| options.patterns.apply(ir, Stage::Recognize)),
            ("half", &|ir| if options.half { halve::halve(ir) } else { Ok(()) }),
            ("fuse", &|ir| options.patterns.apply(ir, Stage::Fuse)),
        ];
        for (name, pass) in passes {
            pass(&mut ir)?;
            ir.verify(name)?;
        }
        Ok(ir)
    }
}
