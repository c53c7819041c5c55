// The losses of a training run, and its evaluations.

// At most nine characters, which the axis has room for.
function significant(number) {
  const rounded = Number(number.toPrecision(4));
  const isPlain = rounded === 0 || (Math.abs(rounded) >= 1e-3 && Math.abs(rounded) < 1e6);
  return isPlain ? String(rounded) : rounded.toExponential().replace("+", "");
}

function lossSection({ losses, evaluations }) {
  byId("loss").hidden = losses.length === 0;
  if (losses.length === 0) return;
  const ends = `From ${significant(losses[0])} to ${significant(losses.at(-1))}`;
  const summary = losses.length === 1 ? `${significant(losses[0])} at the first step.` : `${ends} in ${grouped(losses.length)} steps.`;
  byId("loss-summary").textContent = summary;
  const series = [{ label: "loss", colour: "blue", values: losses }];

  const columns = [
    { title: "Evaluation after step", className: "name", cell: ({ step }) => grouped(step) },
    { title: "Loss", className: "number", cell: ({ loss }) => significant(loss) },
    { title: "Accuracy", className: "number", cell: ({ accuracy }) => (accuracy === null ? "" : percent(accuracy)) },
  ];
  byId("evaluations").hidden = evaluations.length === 0;
  fillTable(byId("evaluations"), columns, evaluations);
  follow([], () => chart(byId("loss-chart"), { x: "step", first: 1, series, show: significant, height: 200 }));
}
