//! Any bytes as a display's file: what is accepted has plain media types, and is all of the file.

use oncevm_protocol::display::split_forms;
use oncevm_test_driver::model::Choices;

pub(crate) fn check(choices: &mut Choices<'_>) {
    let max = choices.below(5);
    let mut file = Vec::new();
    while choices.remain() {
        let len = choices.below(128);
        let piece = choices.bytes(len);
        if choices.one_in(2) {
            file.extend(format!("a/b {}\n", piece.len()).bytes());
        }
        file.extend(piece);
    }
    let Some(forms) = split_forms(&file, max) else { return };
    assert!((1..=max).contains(&forms.len()));
    let mut rest = &file[..];
    for (mime, content) in forms {
        assert!(mime.len() <= 100 && mime.matches('/').count() == 1 && !mime.starts_with('.'));
        assert!(mime.bytes().all(|it| it.is_ascii_alphanumeric() || b"/+-._".contains(&it)));
        let (line, after) = rest.split_at(rest.iter().position(|it| *it == b'\n').unwrap() + 1);
        let length = str::from_utf8(line).unwrap().strip_prefix(mime).unwrap().trim();
        assert_eq!(length.parse(), Ok(content.len()));
        rest = after.strip_prefix(content).unwrap();
    }
    assert!(rest.is_empty());
}
