//! Roots from a registry, with the real skopeo and a registry on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::{fs, thread};

use serde_json::{Value, json};

use crate::layouts::{Layout, config, for_platform};
use crate::support::{Fixture, REBUILD_VARIABLE, failure, succeed, text};
use crate::tars::Tar;

/// Serves the layout's blobs, and its first entry under the tag "1".
fn answer(mut client: &TcpStream, layout: &Layout) -> Option<()> {
    let mut reader = BufReader::new(client);
    // skopeo tries TLS first.
    reader.fill_buf().ok()?.starts_with(b"GET ").then_some(())?;
    let lines = reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let head: Vec<_> = lines.collect();
    let parse = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap_or_default();
    let body = match head[0].split(' ').nth(1)?.rsplit('/').next()? {
        "" => Some(b"{}".to_vec()),
        "1" => {
            let index = parse(&fs::read(layout.0.join("index.json")).ok()?);
            fs::read(layout.blob_path(index["manifests"][0]["digest"].as_str()?)).ok()
        }
        digest => fs::read(layout.blob_path(digest)).ok(),
    };
    let status = if body.is_some() { "200 OK" } else { "404 Not Found" };
    let body = body.unwrap_or_default();
    let kind = parse(&body)["mediaType"].as_str().unwrap_or("application/json").to_owned();
    let fields = format!("Content-Type: {kind}\r\nContent-Length: {}", body.len());
    write!(client, "HTTP/1.1 {status}\r\n{fields}\r\nConnection: close\r\n\r\n").ok()?;
    client.write_all(&body).ok()
}

#[test]
fn an_image_is_downloaded_once_with_the_users_own_settings() {
    let fixture = Fixture::new();
    let (layout, served) = (Layout(fixture.path("layout")), Layout(fixture.path("layout")));
    let publish = |mark: &str| {
        let images = ["arm64", "amd64"].map(|architecture| {
            let layers = [Tar::default().file("which", &format!("{architecture} {mark}")).finish()];
            let config = config(architecture, &layers, json!({"Env": ["A=b"], "User": "5:6"}));
            for_platform(layout.image(&config, &layers), architecture, "")
        });
        let index = layout.index(&images);
        layout.publish(std::slice::from_ref(&index));
        index["digest"].as_str().unwrap().to_owned()
    };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let host = listener.local_addr().unwrap();
    thread::spawn(move || {
        for stream in listener.incoming() {
            let _ = answer(&stream.unwrap(), &served);
        }
    });
    let plain_http = format!("[[registry]]\nlocation = '{host}'\ninsecure = true");
    fixture.write("home/.config/containers/registries.conf", plain_http);
    let builder = |version: &str| {
        let body = format!("root.from.registry = '{host}/team/app{version}'");
        let mut builder = fixture.builder(&[], "demo", &body);
        builder.env("HOME", fixture.path("home")).env_remove("CONTAINERS_REGISTRIES_CONF");
        builder
    };
    let stored = || fixture.image("demo");
    let which = || text(fixture.unpack(&stored()).join("which"));

    let first = publish("old");
    succeed(&mut builder(":1"));
    assert_eq!(which(), "amd64 old");
    assert_eq!(stored().recipe().env["A"], "b");
    assert_eq!(stored().recipe().machine.user, Some([5, 6]));

    publish("new");
    succeed(&mut builder(":1"));
    assert_eq!(which(), "amd64 old");
    succeed(builder(":1").env(REBUILD_VARIABLE, "1"));
    assert_eq!(which(), "amd64 new");
    succeed(&mut builder(&format!(":1@{first}")));
    assert_eq!(which(), "amd64 old");

    let message = failure(&mut builder(":2"));
    assert!(message.contains(&format!("cannot download {host}/team/app:2")), "{message}");
}
