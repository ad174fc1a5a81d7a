"""Mends aiokafka's sign-in by OAUTHBEARER, which tells neither a refused token nor a failed provider from a bug."""

from typing import Any

from aiokafka.conn import AIOKafkaConnection, OAuthAuthenticator
from aiokafka.errors import SaslAuthenticationFailed

from streamgpu.connectors.kafka.client.errors import RetriableError
from streamgpu.core.masking import mask


class _TokenExchange(OAuthAuthenticator):  # type: ignore[misc]
    """The client's side of one OAUTHBEARER exchange."""

    async def step(self, payload: bytes | None) -> Any:
        if payload:  # The broker's answer to a good token is empty (RFC 7628).
            raise SaslAuthenticationFailed
        try:
            return await super().step(payload)
        except Exception as error:  # The user's code, which usually asks an identity provider over the network.
            reason = f"the token provider failed with {type(error).__name__}: {mask(str(error))}"
        raise RetriableError(reason)


class SignedInConnection(AIOKafkaConnection):  # type: ignore[misc]
    """aiokafka's connection, with our own OAUTHBEARER exchange."""

    def authenticator_oauth(self) -> _TokenExchange:
        return _TokenExchange(sasl_oauth_token_provider=self._sasl_oauth_token_provider)
