//! A container registry on loopback, whose one image holds a few of the host's programs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::mock::{Mock, reply};
use crate::util::succeed;

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

const MAKE_LAYER: &str = r#"set -e
mkdir -p root/etc root/app root/old/dir blobs
echo 'app:x:7:8::/app:/bin/sh' > root/etc/passwd
echo 'extra:x:9:app' > root/etc/group
echo old > root/old/dir/file
for program in sh bash cat chmod chown id ln mkdir rm sleep stat truncate; do
    cp --parents -L "/bin/$program" $(ldd "/bin/$program" | grep -o '/[^ ]*') root
done
tar -c --owner=0 --group=0 -C root -f layer ."#;

pub struct ContainerRegistry {
    pub server: Mock,
    dir: PathBuf,
}

impl ContainerRegistry {
    /// Keeps its files in the new directory `dir`. It answers for every name with the tag "1".
    pub fn start(dir: &Path) -> Self {
        fs::create_dir(dir).unwrap();
        succeed(Command::new("sh").args(["-c", MAKE_LAYER]).current_dir(dir));
        let blobs = dir.join("blobs");
        let server = Mock::start(move |request, stream| {
            let path = request.strip_prefix("GET ").and_then(|rest| rest.split(' ').next());
            match path
                .and_then(|path| path.rsplit('/').next())
                .map(|it| (it, fs::read(blobs.join(it))))
            {
                Some(("", _)) => reply(stream, "200 OK\r\nConnection: close", "{}"),
                Some((_, Ok(body))) => reply(
                    stream,
                    &format!("200 OK\r\nConnection: close\r\nContent-Type: {MANIFEST}"),
                    body,
                ),
                // skopeo tries TLS first.
                _ => reply(stream, "404 Not Found\r\nConnection: close", ""),
            }
        });
        let settings = format!(
            "[[registry]]\nprefix = 'docker.io'\nlocation = '{}'\ninsecure = true",
            server.address
        );
        fs::create_dir_all(dir.join(".config/containers")).unwrap();
        fs::write(dir.join(".config/containers/registries.conf"), settings).unwrap();
        Self { server, dir: dir.into() }
    }

    /// Replaces the image with one that has this `config` section.
    pub fn publish(&self, execution: Value) {
        let layer = self.blob("layer.v1.tar", &fs::read(self.dir.join("layer")).unwrap());
        let rootfs = json!({"type": "layers", "diff_ids": [layer["digest"]]});
        let config =
            json!({"os": "linux", "architecture": "amd64", "rootfs": rootfs, "config": execution});
        let config = self.blob("config.v1+json", config.to_string().as_bytes());
        let manifest =
            json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [layer]});
        fs::write(self.dir.join("blobs/1"), manifest.to_string()).unwrap();
    }

    /// Makes a command's skopeo come here in place of Docker Hub.
    pub fn serve_to<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("HOME", &self.dir).env_remove("CONTAINERS_REGISTRIES_CONF");
        command.envs([("NO_PROXY", "*"), ("no_proxy", "*")]).env_remove("XDG_CONFIG_HOME")
    }

    pub fn pulls(&self) -> usize {
        self.server.requests().iter().filter(|it| it.contains("/manifests/")).count()
    }

    fn blob(&self, kind: &str, bytes: &[u8]) -> Value {
        let path = self.dir.join("blob");
        fs::write(&path, bytes).unwrap();
        let digest = format!("sha256:{:.64}", succeed(Command::new("sha256sum").arg(&path)));
        fs::rename(path, self.dir.join("blobs").join(&digest)).unwrap();
        json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest, "size": bytes.len()})
    }
}
