//! Connections: the buffers that a rank makes for a peer, and its imports of the peer's.

use crate::buffers::{Resource, import};
use crate::communicator::{Communicator, Route};
use crate::cuda::*;
use crate::lock;
use crate::peers::{Topic, to_bytes, to_words};
use sim_core::MIB;
use sim_core::ffi::{Status, fetch};

/// A channel's buffers for one peer.
const TO_RECEIVE: u64 = 10 * MIB;
const TO_SEND: u64 = 2 * MIB;
const MULTICAST_BUFFER: u64 = 256 * MIB;

impl Communicator {
    /// The peers of a route, each with the size of the buffer that a channel needs for it.
    fn links(&self, route: Route) -> Vec<(usize, u64)> {
        let (rank, count) = (self.peers.rank, self.peers.count);
        let mut links = match route {
            Route::Ring => vec![
                ((rank + count - 1) % count, TO_RECEIVE),
                ((rank + 1) % count, TO_SEND),
            ],
            // Within a node NCCL's tree is a chain, and that stands for the whole of it here.
            Route::Tree => [rank.wrapping_sub(1), rank + 1]
                .iter()
                .flat_map(|&peer| [(peer, TO_RECEIVE), (peer, TO_SEND)])
                .collect(),
            Route::To(peer) => vec![(peer, TO_SEND)],
            Route::From(peer) => vec![(peer, TO_RECEIVE)],
            Route::Multicast => Vec::new(),
        };
        links.retain(|&(peer, _)| peer != rank && peer < count);
        links
    }

    /// Whether a peer maps this rank's buffers. Across nodes the network card reads them instead.
    fn shares_with(&self, peer: usize) -> bool {
        self.settings.peer_to_peer && self.neighbours().contains(&peer)
    }

    /// Makes a link's buffers, and tells the peer how to import them.
    fn offer(&self, peer: usize, bytes: u64) -> Status {
        let (settings, shared) = (self.settings, self.shares_with(peer));
        // Without peer-to-peer access, ranks of a node meet in host memory.
        let on_host = !shared && self.neighbours().contains(&peer);
        let mut tickets = Vec::new();
        for _ in 0..settings.channels {
            let (buffer, ticket) = self.proxy.run(move || {
                let buffer = if on_host {
                    Resource::pin(bytes)
                } else {
                    Resource::allocate(settings, bytes)
                }?;
                Ok((buffer, shared.then(|| buffer.ticket()).transpose()?))
            })?;
            lock(&self.held_by_proxy).push(buffer);
            tickets.extend(ticket.iter().flat_map(|ticket| ticket.0));
        }
        self.peers.send(peer, Topic::SetUp, &to_bytes(&tickets))
    }

    fn accept(&self, peer: usize) -> Status {
        let tickets = to_words(&self.peers.receive(peer, Topic::SetUp)?);
        let place = self.places()[peer];
        if place.pid == u64::from(std::process::id()) {
            let apart = place.device != self.device && !tickets.is_empty();
            return if apart {
                cudaDeviceEnablePeerAccess(place.device, 0)
            } else {
                Ok(())
            };
        }
        for &ticket in tickets.as_chunks::<8>().0 {
            self.keep(match (self.settings.virtual_memory, ticket) {
                (true, [handle, bytes, ..]) => {
                    Resource::map(import(self.peers.descriptor(peer, handle)?)?, bytes)?
                }
                (false, _) => Resource::Opened(fetch(|out| {
                    cudaIpcOpenMemHandle(out, IpcHandle(ticket), 1)
                })?),
            });
        }
        Ok(())
    }

    /// Connects routes that are not connected yet. Their peers must be doing the same.
    pub fn connect(&self, routes: &[Route]) -> Status {
        if routes.contains(&Route::Multicast) {
            self.bind_multicast(MULTICAST_BUFFER)?;
        }
        let links: Vec<(usize, u64)> = routes.iter().flat_map(|&route| self.links(route)).collect();
        links
            .iter()
            .try_for_each(|&(peer, bytes)| self.offer(peer, bytes))?;
        let peers: Vec<usize> = links.iter().map(|link| link.0).collect();
        peers.iter().try_for_each(|&peer| self.accept(peer))?;
        // A rank may not leave while a peer still needs its socket thread.
        peers
            .iter()
            .try_for_each(|&peer| self.peers.send(peer, Topic::Connected, &[]))?;
        peers
            .iter()
            .try_for_each(|&peer| self.peers.receive(peer, Topic::Connected).map(drop))?;
        lock(&self.connected).extend(routes);
        Ok(())
    }

    pub fn has_multicast(&self) -> Status<bool> {
        const MULTICAST_SUPPORTED: i32 = 132;
        let supported =
            fetch(|out| cudaDeviceGetAttribute(out, MULTICAST_SUPPORTED, self.device))? != 0;
        Ok(supported && self.settings.multicast && self.neighbours().len() > 1)
    }

    /// The node's first rank makes a multicast object, and each rank binds memory of its own to it.
    pub fn bind_multicast(&self, bytes: u64) -> Status {
        let (team, device) = (self.neighbours(), self.device);
        let leads = team[0] == self.peers.rank;
        let made = leads
            .then(|| fetch(|out| cuMulticastCreate(out, &[team.len() as u64, bytes, 1, 0])))
            .transpose()?;
        let leaders = self.peers.exchange(&team, &[made.unwrap_or(0)])?[0][0];
        let object = match made {
            Some(object) => object,
            None => import(self.peers.descriptor(team[0], leaders)?)?,
        };
        cuMulticastAddDevice(object, device)?;
        let IpcHandle([memory, ..]) = self
            .keep(Resource::allocate(self.settings, bytes)?)
            .ticket()?;
        self.peers.exchange(&team, &[])?;
        cuMulticastBindMem(object, 0, memory, 0, bytes, 0)?;
        self.keep(Resource::map(object, bytes)?);
        self.keep(Resource::Binding {
            object,
            device,
            bytes,
        });
        Ok(())
    }
}
