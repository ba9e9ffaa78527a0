use super::*;

const HASH: &str = "9F86D081884C7D659A2FEAA0C55AD015A3BF4F1B2B0B822CD15D6C15B0F00A08";

#[test]
fn an_error_gives_the_line_and_the_cause_but_no_token() {
    let tenant = |rest: &str| format!("[tenants.a]\ntoken_sha256 = ['{HASH}']\n{rest}");
    let grant = |rest: &str| format!("\n[grants.a]\n{rest}");
    for (text, line, cause) in [
        ("\n\nlisen = ''".into(), 3, "unknown field `lisen`"),
        ("listen = '7878'".into(), 1, "not an address"),
        ("new = 1\nformat = 2".into(), 2, "format 1 only"),
        ("[pools]\npython = -1".into(), 2, "expected usize"),
        ("[executor]\nmax_running = 0".into(), 2, "nonzero"),
        ("[tls]\nkey = 'k'".into(), 1, "missing field `certificate`"),
        ("\n[pools".into(), 2, "unclosed table"),
        ("[tenants.a]\ntoken_sha256 = ['secret']".into(), 2, "64 hex digits"),
        ("[tenants.a]\ntoken_sha256 = 'secret'".into(), 2, "expected a sequence"),
        ("[tenants.'a b']\ntoken_sha256 = []".into(), 1, "a tenant's name"),
        (tenant("runs_per_second = 0"), 3, "a rate is"),
        (tenant("grants = ['db']"), 3, "no grant is named"),
        ("[grants.a]\negress = []\n[grants.A]\negress = []".into(), 1, "only in letter case"),
        (grant("max_uses = 1"), 2, "one of webhook, upstream and egress"),
        (grant("egress = ['http://a']"), 2, "is not a host"),
        (grant("egress = ['a']\nallow = ['GET /']"), 2, "allow does not apply to egress"),
        (grant("upstream = 'http://a'"), 2, "allows no request"),
        (grant("upstream = 'http://a'\nallow = ['/items']"), 2, "a method and a path"),
        (grant("webhook = 'http://me:secret@a'"), 2, "no user"),
        (grant("webhook = 'http://a'\nheaders = [{name = 'a'}]"), 2, "one of env and file"),
        (grant("webhook = 'http://a'\nheaders = [{name = 'a', env = 'NO_SUCH'}]"), 2, "not set"),
        (grant("webhook = 'http://a'\nheaders = [{name = 'a', value = 'secret'}]"), 4, "unknown"),
        (tenant("burst = 3"), 3, "needs runs_per_second"),
        (tenant(&format!("[tenants.b]\ntoken_sha256 = ['{}']", HASH.to_lowercase())), 4, "twice"),
    ] {
        let error =
            Config::parse(&text).and_then(|config| config.executor_builder()).err().unwrap();
        let error = crate::text::error_message(&*error);
        assert!(error.contains(&format!("line {line}: ")) && error.contains(cause), "{error}");
        assert!(!error.contains("secret"), "{error}");
    }
}

#[test]
fn a_file_from_windows_reads_the_same_and_ceilings_are_inherited() {
    let text = format!(
        "\u{feff}[ceilings]\r\ncode_bytes = 5\r\ntime_ms = 6\r\n[audit]\r\npath = 'log'\r\n\
         [tenants.a]\r\ntoken_sha256 = ['{HASH}']\r\nceilings.time_ms = 7\r\n"
    );
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("oncevm.toml");
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), &utf16] {
        std::fs::write(&file, bytes).unwrap();
        let config = Config::read(&file).unwrap();
        let own = config.ceilings(config.tenants.values().next());
        assert_eq!((own.code_bytes, own.time_ms, config.ceilings(None).time_ms), (5, 7, 6));
        assert_eq!(config.audit.unwrap().path, directory.path().join("log"));
    }
}

#[test]
fn the_manuals_example_is_valid() {
    let manual = include_str!("../../../docs/serving.md");
    let example = manual.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    assert_eq!(Config::parse(example).unwrap().tenants.len(), 1);
}

#[test]
fn the_golden_configuration_keeps_its_meaning() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/golden/oncevm.toml");
    let config = Config::read(&path).unwrap();
    config.executor_builder().map(drop).unwrap();
    let own = config.ceilings(config.tenants.values().next());
    assert_eq!([own.code_bytes, own.request_bytes, own.time_ms, own.output_bytes], [10, 2, 3, 4]);
    assert_eq!([own.result_bytes, own.files, own.changes], [5, 6, 7]);
    assert_eq!([own.changes_bytes, own.lifetime_ms], [8, 9]);
    assert_eq!((config.listen.0.port(), config.http.client_timeout().as_secs()), (7900, 5));
    assert_eq!(config.audit.unwrap().path, path.with_file_name("audit.jsonl"));
    assert_eq!(config.tls.unwrap().key, path.with_file_name("key.pem"));
}
