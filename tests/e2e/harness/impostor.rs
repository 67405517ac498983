//! Speaks to Flightdeck as a gateway does.

use arrestor_net::channel::{self, FleetChannel, TlsOptions};
use arrestor_wire::Shipment;
use arrestor_wire::flightdeck_client::FlightdeckClient;
use uuid::Uuid;

use super::Deployment;

impl Deployment {
    pub fn as_gateway(&self) -> FlightdeckClient<FleetChannel> {
        let endpoint = TlsOptions::default().endpoint(&self.internal_url).unwrap();
        FlightdeckClient::new(channel::connect(
            &endpoint,
            &self.secrets["ARRESTOR_FLEET_TOKEN"].parse().unwrap(),
        ))
    }

    pub fn shipper(&self) -> impl AsyncFn(Uuid, usize, &str) {
        let client = self.as_gateway();
        async move |boot, offset, lines| {
            let (boot, offset, lines) = (boot.to_string(), offset as u64, lines.to_owned().into());
            client
                .clone()
                .ship(Shipment {
                    gateway: "test".into(),
                    boot,
                    offset,
                    lines,
                    last: false,
                })
                .await
                .unwrap();
        }
    }
}
