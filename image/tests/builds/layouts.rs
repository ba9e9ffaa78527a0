//! Writes OCI layouts.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::tars::gzip;

pub(crate) const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub(crate) const INDEX: &str = "application/vnd.oci.image.index.v1+json";

pub(crate) fn sha256(bytes: &[u8]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, bytes);
    digest.as_ref().iter().fold("sha256:".into(), |text, byte| format!("{text}{byte:02x}"))
}

pub(crate) fn config(architecture: &str, layers: &[Vec<u8>], execution: Value) -> Value {
    let diff_ids: Vec<_> = layers.iter().map(|layer| sha256(layer)).collect();
    let rootfs = json!({"type": "layers", "diff_ids": diff_ids});
    json!({"os": "linux", "architecture": architecture, "rootfs": rootfs, "config": execution})
}

pub(crate) struct Layout(pub(crate) PathBuf);

impl Layout {
    pub(crate) fn blob_path(&self, digest: &str) -> PathBuf {
        self.0.join("blobs").join(digest.replace(':', "/"))
    }

    /// Stores a blob and returns its descriptor, as the next two do.
    pub(crate) fn blob(&self, media_type: &str, bytes: &[u8]) -> Value {
        fs::create_dir_all(self.0.join("blobs/sha256")).unwrap();
        fs::write(self.blob_path(&sha256(bytes)), bytes).unwrap();
        json!({"mediaType": media_type, "digest": sha256(bytes), "size": bytes.len()})
    }

    pub(crate) fn image(&self, config: &Value, layers: &[Vec<u8>]) -> Value {
        let layer = |tar| self.blob("application/vnd.oci.image.layer.v1.tar+gzip", &gzip(tar));
        let config = config.to_string();
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": self.blob("application/vnd.oci.image.config.v1+json", config.as_bytes()),
            "layers": Vec::from_iter(layers.iter().map(|tar| layer(tar))),
        });
        self.blob(MANIFEST, manifest.to_string().as_bytes())
    }

    pub(crate) fn index(&self, manifests: &[Value]) -> Value {
        self.blob(INDEX, index_text(manifests).as_bytes())
    }

    pub(crate) fn publish(&self, manifests: &[Value]) {
        fs::write(self.0.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        fs::write(self.0.join("index.json"), index_text(manifests)).unwrap();
    }

    /// Makes it hold one image, for amd64.
    pub(crate) fn publish_one(&self, layers: &[Vec<u8>], execution: Value) {
        self.publish(&[self.image(&config("amd64", layers, execution), layers)]);
    }
}

pub(crate) fn for_platform(mut descriptor: Value, architecture: &str, variant: &str) -> Value {
    descriptor["platform"] =
        json!({"os": "linux", "architecture": architecture, "variant": variant});
    descriptor
}

fn index_text(manifests: &[Value]) -> String {
    json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": manifests}).to_string()
}
