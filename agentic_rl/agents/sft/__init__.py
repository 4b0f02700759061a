"""Reading what a row of SFT data means, in the forms of TRL, OpenAI, ShareGPT and ms-swift."""
