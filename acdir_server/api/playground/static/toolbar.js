// A row of buttons that takes one Tab stop. The arrows, Home and End move within it.

export function fillToolbar(row, buttons) {
  row.replaceChildren();
  for (const button of buttons) row.appendChild(button).tabIndex = -1;
  let stop = buttons[0];
  if (stop) stop.tabIndex = 0;
  for (const button of buttons) {
    button.onfocus = () => {
      stop.tabIndex = -1;
      (stop = button).tabIndex = 0;
    };
  }
  row.onkeydown = (event) => {
    const { previousSibling: previous, nextSibling: next } = event.target;
    const targets = { ArrowLeft: previous, ArrowUp: previous, ArrowRight: next, ArrowDown: next, Home: row.firstChild, End: row.lastChild };
    if (!(event.key in targets) || event.altKey) return;
    event.preventDefault();
    targets[event.key]?.focus();
  };
}
