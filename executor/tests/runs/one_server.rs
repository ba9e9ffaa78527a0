use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use oncevm_executor::Network;

/// Every name is public, and leads to one server of the test.
pub(crate) struct OneServer(pub(crate) SocketAddr);

impl Network for OneServer {
    fn resolve(&self, _: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        Ok(vec![([1, 1, 1, 1], port).into()])
    }

    fn connect(&self, _: SocketAddr, _: Duration) -> io::Result<TcpStream> {
        TcpStream::connect(self.0)
    }
}
