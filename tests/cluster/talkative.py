from tests.mine import Net


class Talkative(Net):
    def forward(self, x):
        if self.training:
            print(f"training on {len(x)}")
        return super().forward(x)
