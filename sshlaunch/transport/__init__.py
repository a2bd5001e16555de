"""One byte stream to the agent on one host: by Fabric, by the system's ssh, or to a local process."""

import warnings

# paramiko 3.4 has a newer cryptography print this twice as it is imported, of a cipher that we never use.
warnings.filterwarnings("ignore", "TripleDES has been moved", module="paramiko")
