//! The door with no socket, for the fuzzer.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use bytes::BufMut;
use tokio::io::AsyncRead;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::api::Client;
use super::guard::Shape;
use super::table::Api;
use super::{Door, KafkaOptions, connection};
use crate::Node;
use crate::auth::LOGIN_TIMEOUT;

/// Serves one connection, and gives all that it was sent.
pub async fn converse(node: Node, input: impl AsyncRead + Unpin) -> Vec<u8> {
    let door = Door::new(node, KafkaOptions { advertised_host: None, auto_create: true }, CancellationToken::new());
    let (address, mut output) = (SocketAddr::from((Ipv4Addr::LOCALHOST, 0)), Vec::new());
    let client = Client::new(Arc::new(door), address, address, CancellationToken::new());
    connection::converse(&Arc::new(client), input, &mut output, Instant::now() + LOGIN_TIMEOUT).await;
    output
}

/// A frame for each version of each API. Every string in it is `name`, every array has one element, every id is
/// `number`, and so is every other number.
pub fn frames(name: &str, number: u8, blob: &[u8]) -> Vec<Vec<u8>> {
    let versions = Api::all(true).flat_map(|api| api.versions.clone().map(move |version| (api, version)));
    let frame = |(api, version): (&Api, i16)| {
        let mut pen = Pen { bytes: Vec::new(), version, is_flexible: false, name, number, blob };
        [api.key as i16, version, 0, 1].into_iter().for_each(|word| pen.bytes.put_i16(word));
        pen.write(Shape::Text);
        pen.is_flexible = api.is_flexible(version);
        [&[][..], api.request].into_iter().for_each(|fields| pen.write(Shape::Struct(fields)));
        [&(pen.bytes.len() as u32).to_be_bytes()[..], &pen.bytes].concat()
    };
    versions.map(frame).collect()
}

struct Pen<'a> {
    bytes: Vec<u8>,
    version: i16,
    is_flexible: bool,
    name: &'a str,
    number: u8,
    /// Under 127 bytes, like the name.
    blob: &'a [u8],
}

impl Pen<'_> {
    fn write(&mut self, shape: Shape) {
        match shape {
            Shape::Fixed(size_bytes) => self.bytes.extend(vec![0; size_bytes - 1].into_iter().chain([self.number])),
            Shape::Text => self.sized(2, self.name.len(), self.name.as_bytes()),
            Shape::Blob => self.sized(4, self.blob.len(), self.blob),
            Shape::Array(element) => {
                self.sized(4, 1, &[]);
                self.write(*element);
            }
            Shape::Struct(fields) => {
                let version = self.version;
                fields
                    .iter()
                    .filter(|field| (field.1..=field.2).contains(&version))
                    .for_each(|field| self.write(field.0));
                self.bytes.extend(self.is_flexible.then_some(0));
            }
            Shape::NullableStruct(fields) => {
                self.bytes.push(1);
                self.write(Shape::Struct(fields));
            }
        }
    }

    fn sized(&mut self, fixed_bytes: usize, len: usize, bytes: &[u8]) {
        match self.is_flexible {
            true => self.bytes.push(len as u8 + 1),
            false => self.bytes.put_uint(len as u64, fixed_bytes),
        }
        self.bytes.extend(bytes);
    }
}
