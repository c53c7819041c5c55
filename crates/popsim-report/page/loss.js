// The losses of a training run, and its evaluations.

const significant = (number) => String(Number(number.toPrecision(4)));

function lossSection({ losses, evaluations }) {
  byId("loss").hidden = losses.length === 0;
  if (losses.length === 0) return;
  const ends = `From ${significant(losses[0])} to ${significant(losses.at(-1))}`;
  byId("loss-summary").textContent = `${ends} in ${grouped(losses.length)} steps.`;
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
