//! Python's cells as Jupyter's. `scripts/jupyter` compares many more with a real kernel.

use oncevm_executor::{Run, Sandbox, Status};
use serde_json::{Value, json};

use crate::support::*;

#[track_caller]
fn value(sandbox: &Sandbox, code: &str) -> Value {
    let run = succeeded(cell(sandbox, code));
    assert_eq!(run.stderr, "");
    run.result.unwrap_or_default()
}

fn shown(run: &Run) -> Vec<(&str, &str)> {
    run.displays.iter().map(|it| (&*it.mime, it.text().unwrap_or("bytes"))).collect()
}

#[test]
fn an_indent_the_history_and_a_syntax_error_need_no_ipython() {
    let sandbox = sandbox("python");
    assert_eq!(value(&sandbox, "\n    n = 20\n    n + 22"), 42);
    assert_eq!(
        value(&sandbox, "_, Out[1], In[1].split()[0], __IPYTHON__"),
        json!([42, 42, "n", true])
    );
    assert_eq!(error_kind(&cell(&sandbox, "n = = 1")), "SyntaxError");
    assert_eq!(value(&sandbox, "import sys; 'IPython' in sys.modules"), false);
}

#[test]
#[ignore = "imports IPython and starts processes"]
fn shell_escapes_magics_and_ipythons_displays_work_and_leave_nothing_behind() {
    let sandbox = sandbox("python");
    let run = succeeded(cell(&sandbox, "n = 2\n!echo hi {n}\nwords = !echo a; echo b\nwords"));
    assert_eq!((&*run.stdout, run.result), ("hi 2\n", Some(json!(["a", "b"]))));

    let code = "from IPython.display import Markdown, display\ndisplay(Markdown('# Title'))";
    let text = "<IPython.core.display.Markdown object>";
    assert_eq!(shown(&cell(&sandbox, code)), [("text/markdown", "# Title"), ("text/plain", text)]);

    let run = cell(&sandbox, "\n%env A=1\n1 / 0");
    assert_eq!((run.status, error_kind(&run)), (Status::Error, "ZeroDivisionError"));
    let start = "Traceback (most recent call last):\n  File \"<cell 3>\", line 3";
    assert!(run.stderr.starts_with(start) && !run.stderr.contains('\x1b'), "{run:?}");

    assert_eq!(value(&sandbox, "import threading; threading.active_count()"), 1);
    assert!(sandbox.diff().unwrap().list.is_empty());
}

const LABELS: &str = "
import io, matplotlib.pyplot as plt, seaborn
def draw(text):
    figure = plt.figure(figsize=(2, 1))
    figure.text(0, 0.5, text)
    figure.savefig(pixels := io.BytesIO(), format='raw')
    plt.close()
    return pixels.getvalue()
def has_glyphs():
    # A box in place of a glyph is the same for all of a script's letters.
    pairs = '中国', 'かな', '한글', 'عب', 'कम', 'กข'
    return all(draw(a) != draw(b) for a, b in pairs) and draw('中 $x$') != draw('国 $x$')
found = [has_glyphs()]
seaborn.set_theme()
found.append(has_glyphs())
plt.rcParams['font.sans-serif'] = ['SimHei']
found + [has_glyphs()]";

#[test]
#[ignore = "imports pandas and matplotlib"]
fn python_data_draws_many_scripts_writes_excel_and_shows_plotly() {
    let sandbox = sandbox("python-data");
    let code = "%pip install -q numpy\nimport numpy\nnumpy.arange(4).sum()";
    assert_eq!(value(&sandbox, code), 6);
    assert_eq!(value(&sandbox, LABELS), json!([true, true, true]));

    let files = "import pandas
pandas.DataFrame({'n': [1, 41]}).to_excel('n.xlsx')
pandas.read_excel('n.xlsx').to_parquet('n.parquet')
pandas.read_parquet('n.parquet').n.sum()";
    assert_eq!(value(&sandbox, files), 42);

    // `gc.get_objects` does not list objects from before the snapshot.
    let are_early = "import gc, IPython, scipy.stats
{id(IPython), id(scipy.stats)}.isdisjoint(map(id, gc.get_objects()))";
    assert_eq!(value(&sandbox, are_early), true);

    let plot = "import plotly.graph_objects as go; go.Figure(go.Bar(y=[1])).show()";
    for run in [cell(&sandbox, plot), run(job("python-data", plot))] {
        let types = Vec::from_iter(shown(&run).into_iter().map(|it| it.0));
        assert_eq!(types, ["application/vnd.plotly.v1+json", "text/html", "text/plain"], "{run:?}");
    }
}
