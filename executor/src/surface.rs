//! Everything that a guest can reach, for `oncevm surface`.

use oncevm_grants::{CLOSED_NETWORKS, LIMITS, PORT, ROUTES};
use oncevm_protocol::{Channel, MAX_FRAME_TO_HOST, Reply};
pub use oncevm_vmm::surface::{Entry, Section};
use serde::de::{self, Deserialize, Deserializer, Visitor};

/// Lists the sections in order, from the CPU to the executor.
pub fn sections() -> Vec<Section> {
    let named = |names: &'static [&'static str]| names.iter().map(|name| (*name, ""));
    let mut sections = oncevm_vmm::surface::sections();
    sections.extend([
        Section::new(
            "system_calls",
            "A worker may make these once its guest runs. Any other kills it.",
            oncevm_worker::system_calls(),
        ),
        Section::new(
            "agent_replies",
            format!("One in each frame of at most {MAX_FRAME_TO_HOST} bytes. Any other, or one that was not asked for, ends the VM."),
            named(variants::<Reply>()),
        ),
        Section::new("agent_channels", "What the bytes of a Data reply can be.", named(variants::<Channel>())),
        Section::new(
            "gateway_requests",
            format!("Only with grants: one on each connection to port {PORT} of the guest's loopback."),
            ROUTES,
        ),
        Section::new(
            "gateway_limits",
            "Beside those of each grant.",
            LIMITS.map(|(name, max)| (name, format!("at most {max}"))),
        ),
        Section::new(
            "closed_networks",
            "Egress refuses these unless its grant lists them. IPv4 in IPv6 counts as IPv4.",
            CLOSED_NETWORKS,
        ),
    ]);
    sections
}

/// The variant names that an enum's `Deserialize` accepts.
fn variants<T: Deserialize<'static>>() -> &'static [&'static str] {
    struct VariantRecorder<'a>(&'a mut &'static [&'static str]);

    impl<'de> Deserializer<'de> for VariantRecorder<'_> {
        type Error = de::value::Error;

        fn deserialize_enum<V: Visitor<'de>>(
            self,
            _: &str,
            variants: &'static [&'static str],
            visitor: V,
        ) -> Result<V::Value, Self::Error> {
            *self.0 = variants;
            self.deserialize_any(visitor)
        }

        fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
            Err(de::Error::custom("there is no value"))
        }

        serde::forward_to_deserialize_any! {
            bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
            unit_struct newtype_struct seq tuple tuple_struct map struct identifier ignored_any
        }
    }

    let mut names: &[&str] = &[];
    let _ = T::deserialize(VariantRecorder(&mut names));
    names
}
